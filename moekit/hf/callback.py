"""The routers' losses and the experts' load, in the log of transformers' `Trainer`."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from moekit.distributed.agreement import from_group
from moekit.hf.routers import check_no_unknown_moe, hf_routers_of
from moekit.hf.trainer import RouterSteps
from moekit.io import run_folder
from moekit.router.controls import collect_stats, routers_of
from moekit.router.statistics import LayerStats

try:
    from transformers import DefaultFlowCallback, Trainer, TrainerCallback
except ImportError as error:
    raise ImportError("MoECallback needs transformers. In moekit's folder: pip install '.[hf]'") from error


class MoECallback(RouterSteps, TrainerCallback):
    """`trainer.add_callback(MoECallback(trainer))`.

    It adds the routers' losses to the trainer's log, and writes each log with the experts' load into `folder` (by
    default the trainer's output folder) for `moekit report`. The model trains the same without it. Its MoE layers may
    be moekit's or transformers' own.
    """

    def __init__(self, trainer: Trainer, folder: str | os.PathLike | None = None) -> None:
        if not isinstance(trainer, Trainer):
            raise ValueError("MoECallback takes the trainer: trainer.add_callback(MoECallback(trainer)).")
        super().__init__(trainer)
        self.folder = Path(folder or trainer.args.output_dir)
        self._steps: list[list[LayerStats]] = []  # since the last log
        self._line: dict[str, Any] = {}  # waits for the step's evaluation
        self._has_own_routers = False
        self._pooled_losses: list[Tensor] = []  # transformers' own balance loss, of each batch since the last log
        self._hooks = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        model = self.trainer.model
        self._has_own_routers = bool(routers_of(model))
        others = hf_routers_of(model)
        if not (self._has_own_routers or others):
            check_no_unknown_moe(model, "MoECallback")
            raise ValueError("MoECallback found no MoE layer in the model. Call moekit.moefy on it first.")
        super().on_train_begin()
        for router in others.values():
            router.counter.has_missed_calls = False  # none before training is wanted
        self._hooks.close()
        if others:
            self._hooks.enter_context(model.register_forward_hook(self._save_pooled_loss))
        self._pooled_losses = []
        self._steps = []
        self._line = {}
        # Right after the callback that decides when to log, and so before those that send the log somewhere.
        handler = self.trainer.callback_handler
        handler.callbacks = sorted(
            handler.callbacks, key=lambda each: (not isinstance(each, DefaultFlowCallback), each is not self)
        )
        if state.is_world_process_zero:
            _open_folder(self.folder, state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._has_own_routers:
            super().on_step_begin()
        collect_stats(self.trainer.model)  # evaluation is no part of the load
        self._write_line()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._has_own_routers:
            super().on_step_end()
        self._steps.append(collect_stats(self.trainer.model))
        control.should_log |= control.should_evaluate or control.should_training_stop

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log |= control.should_evaluate or control.should_training_stop

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs and self._steps:
            losses, load = _summarise(self._steps, self._pooled_losses)
            logs.update(losses)
            state.log_history[-1].update(losses)
            self._steps = []
            self._pooled_losses.clear()
            if state.is_world_process_zero and math.isfinite(logs["loss"]):
                self._line = {"step": state.global_step, **_finite(logs), "tokens_per_expert": load}
        elif "eval_loss" in logs and self._line.get("step") == state.global_step:
            self._line |= _finite({"held_out_loss": logs["eval_loss"]})

    def on_save(self, *_: Any, **__: Any) -> None:
        self._write_line()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._write_line()
        self._hooks.close()

    def _save_pooled_loss(self, model: nn.Module, args: tuple, output: Any) -> None:
        if model.training and isinstance(output, Mapping) and isinstance(loss := output.get("aux_loss"), Tensor):
            self._pooled_losses.append(loss.detach())

    def _write_line(self) -> None:
        if self._line:
            run_folder.append_metrics(self.folder, self._line)
        self._line = {}


def _open_folder(folder: Path, step: int) -> None:
    """Go on from `step`. An earlier run's metrics are moved aside, to metrics.1.jsonl and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    metrics = folder / run_folder.METRICS_FILE
    header = run_folder.read_header(folder)
    if header is not None and "trainer" not in header:
        raise ValueError(f"{folder} belongs to a run of `moekit train`. Give MoECallback another folder.")
    if not step and metrics.exists():
        names = (metrics.with_suffix(f".{number}.jsonl") for number in count(1))
        metrics.rename(next(name for name in names if not name.exists()))
    run_folder.rewind_metrics(folder, step)
    run_folder.write_header(folder, {"trainer": "transformers"})


def _summarise(steps: list[list[LayerStats]], pooled: list[Tensor]) -> tuple[dict[str, float], dict[str, list[int]]]:
    """The losses' means and each layer's load, over these steps on all ranks."""
    own = [sum(layer.tokens_per_expert for layer in each).tolist() for each in zip(*steps, strict=True)]  # type: ignore[union-attr]
    values = defaultdict(list)
    for layer in (layer for step in steps for layer in step if layer.aux_loss is not None):
        share = layer.dropped / max(layer.dropped + int(layer.tokens_per_expert.sum()), 1)
        named = {"aux_loss": layer.aux_loss, "z_loss": layer.z_loss, **layer.gate_losses, "dropped_share": share}
        for name, value in named.items():
            values[name].append(value)
    if pooled:
        values["aux_loss"] += map(float, pooled)
    mine: Any = own, {name: fmean(each) for name, each in values.items()}  # type: ignore[arg-type]
    loads, means = zip(*(from_group(mine) if dist.is_initialized() else [mine]), strict=True)
    losses = {name: fmean(each[name] for each in means if name in each) for name in means[0]}
    by_layer = zip(steps[0], zip(*loads, strict=True), strict=True)
    return losses, {layer.name: list(map(sum, zip(*counts, strict=True))) for layer, counts in by_layer}


def _finite(logs: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in logs.items() if isinstance(value, int | float) and math.isfinite(value)}
