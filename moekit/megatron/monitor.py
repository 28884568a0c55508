"""`watch`: each MoE layer's load and traffic in Megatron's console log, TensorBoard and W&B, and in a file."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from moekit.io.figures import Figures
from moekit.io.routing_log import Record, RoutingLog
from moekit.megatron.layer import MoELayer
from moekit.megatron.watching import display
from moekit.megatron.watching.gathering import LoadReader, gather
from moekit.megatron.watching.training_loop import Settings, Step, job_settings, listening
from moekit.router.load import Ranks


@contextmanager
def watch(
    layers: Collection[MoELayer], out: Path | None = None, *, log_interval: int | None = None
) -> Iterator["Monitor"]:
    """Report on `layers`, which may gain and lose members meanwhile. Every rank of the job must enter it.

    The folder `out` gets the file for `moekit report`. It and `log_interval` default to the job's own settings.
    """
    if log_interval is not None and (not isinstance(log_interval, int) or log_interval < 1):
        raise ValueError(f"log_interval={log_interval!r} must be a whole number of steps, and at least 1.")
    monitor = Monitor(layers, None if out is None else Path(out), log_interval)
    with listening(monitor.on_step):
        yield monitor


class Monitor:
    def __init__(self, layers: Collection[MoELayer], out: Path | None, log_interval: int | None) -> None:
        self._layers = layers
        self._out = out
        self._log_interval = log_interval
        self._reader = LoadReader()
        self._reader.read(layers)  # what they have done so far is no part of the first step
        self._saw_layers = bool(layers)
        self._settings = Settings()
        self._log: RoutingLog | None = None
        self._last_iteration: int | None = None
        self._num_steps = 0  # since the last gathering

    @property
    def saw_layers(self) -> bool:
        """Whether this rank has had a layer, or, once the loop has made a step, any rank of the job."""
        return self._saw_layers or bool(self._layers)

    def on_step(self, step: Step) -> str:
        """Megatron prints at each log interval and after a job's first step. In between, this only counts."""
        if step.iteration == self._last_iteration:  # a loop with several models may report for each
            return ""
        is_first = self._last_iteration is None or step.iteration < self._last_iteration  # or after a restart
        self._last_iteration = step.iteration
        self._num_steps += 1
        if is_first:
            self._adopt(job_settings())
        elif step.iteration % (self._log_interval or self._settings.log_interval):
            return ""

        groups = step.pg_collection or ProcessGroupCollection.use_mpu_process_groups(["tp_ep", "tp_dp_cp", "pp"])
        ranks = Ranks(groups.tp_ep, [groups.tp_dp_cp, groups.pp], torch.device(torch.cuda.current_device()))
        record = self._gather(step.iteration, ranks)
        if not record.layers:
            return ""
        _tell_writers(record, step)
        if all(group.rank() == group.size() - 1 for group in ranks.dimensions):  # where Megatron prints too
            self._log = self._log or RoutingLog(self._out or _default_folder(self._settings))
            self._log.append(record)
            print(display.table(record), flush=True)
        return display.summary(record)

    def _adopt(self, settings: Settings) -> None:
        if settings != self._settings:  # a script may run one job after another, each with its own folder
            self._settings = settings
            self._log = None

    def _gather(self, iteration: int, ranks: Ranks) -> Record:
        gathered = gather(self._reader.read(self._layers), self.saw_layers, ranks)
        self._saw_layers = gathered.any_rank_has_layers
        num_steps = self._num_steps
        self._num_steps = 0
        return Record(
            iteration, num_steps, {name: _per_step(each, num_steps) for name, each in gathered.layers.items()}
        )


def _per_step(figures: Figures, num_steps: int) -> Figures:
    if figures.bytes_sent is None:
        return figures
    return figures._replace(bytes_sent=round(figures.bytes_sent / num_steps))


def _tell_writers(record: Record, step: Step) -> None:
    if step.writer is not None:
        for tag, value in display.scalars(record).items():
            step.writer.add_scalar(tag, value, record.step)
    if step.wandb_writer is not None:
        step.wandb_writer.log(display.scalars(record), record.step)


def _default_folder(settings: Settings) -> Path:
    for folder in (settings.tensorboard_dir, settings.save):
        if folder and "://" not in str(folder):  # either may name an object store
            return Path(folder)
    return Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
