"""`watch`: each MoE layer's load and traffic in Megatron's console log, TensorBoard and W&B, and in a file.

It hooks the call in which a training loop reports its MoE losses, once a step. Its collectives depend on the job's
groups alone, and never on a rank's layers: a stage may be dense, and ranks free an unused model at different times.
"""

import inspect
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from moekit.config import check_count
from moekit.io.figures import TITLES, Figures, by_layer, of_model, short
from moekit.io.routing_log import Record, RoutingLog
from moekit.kernels.route.routing import ROUTES_ASKED_FOR
from moekit.megatron.checkpoints import is_in_object_store
from moekit.megatron.compat import GLOBAL_ARGS, GLOBAL_RUN_CONFIG, loss_reporter
from moekit.megatron.layer import MoELayer
from moekit.megatron.patching import arguments_of, wrap_permanently
from moekit.router.collection import Load, Ranks, pool, traffic_of
from moekit.router.router import find_router

_MAX_LAYERS_PER_BLOCK = 20
_monitors: list["Monitor"] = []


@contextmanager
def watch(
    layers: Collection[MoELayer], out: Path | None = None, *, log_interval: int | None = None
) -> Iterator["Monitor"]:
    """Report on `layers`, which may gain and lose members meanwhile. Every rank of the job must enter it.

    The folder `out` gets the file for `moekit report`. It and `log_interval` default to the job's own settings.
    """
    check_count("log_interval", log_interval, optional=True)
    monitor = Monitor(layers, None if out is None else Path(out), log_interval)
    wrap_permanently(*loss_reporter(), _report_with_monitors)
    _monitors.append(monitor)
    try:
        yield monitor
    finally:
        _monitors.remove(monitor)


def _report_with_monitors(report: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    text = report(*args, **kwargs)
    if not _monitors:
        return text
    given = arguments_of(report, *args, **kwargs)
    step = Step._make(given.get(field) for field in Step._fields)
    additions = [monitor.on_step(step) for monitor in _monitors]
    return "".join([text, *additions]) if isinstance(text, str) else text


class Step(NamedTuple):
    """What the loop passes to the call that reports its MoE losses."""

    iteration: int
    writer: Any  # TensorBoard's, on the one rank that has it
    wandb_writer: Any
    pg_collection: Any  # None stands for the groups of `parallel_state`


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
        """Returns the text to add to the loop's line. That is printed after a job's first step and at each interval."""
        if step.iteration == self._last_iteration:  # a loop with several models may report for each
            return ""
        is_first = self._last_iteration is None or step.iteration < self._last_iteration  # or after a restart
        self._last_iteration = step.iteration
        self._num_steps += 1
        if is_first:
            if (settings := _job_settings()) != self._settings:  # a script may run one job after another
                self._settings = settings
                self._log = None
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
            print(table(record), flush=True)
        return "".join(
            f" moe {TITLES[name]}: {short(name, value)} |" for name, value in of_model(record.layers).items()
        )

    def _gather(self, iteration: int, ranks: Ranks) -> Record:
        """All ranks call it, and all get the same result."""
        own = self._reader.read(self._layers)
        num_steps = self._num_steps
        self._num_steps = 0
        needs = [
            self.saw_layers,
            max((place.mtp_depth for place, _ in own), default=0),
            max((place.number for place, _ in own), default=0),
            max((max(len(load.tokens_per_expert), load.ep_size) for _, load in own), default=0),
        ]
        any_has_layers, last_depth, last_number, width = ranks.largest(torch.tensor(needs, device="cpu")).tolist()
        self._saw_layers = bool(any_has_layers or width)
        if not width:
            return Record(iteration, num_steps, {})
        rows_per_depth = last_number + 1
        by_row = [(place.mtp_depth * rows_per_depth + place.number, load) for place, load in own]
        layers = {}
        for row, pooled in pool(by_row, (last_depth + 1) * rows_per_depth, width, ranks).items():
            figures = pooled.figures
            if figures.bytes_sent is not None:
                figures = figures._replace(bytes_sent=round(figures.bytes_sent / num_steps))
            layers[Place(*divmod(row, rows_per_depth)).name] = figures
        return Record(iteration, num_steps, layers)


class Place(NamedTuple):
    """Where a layer is in its model. Both numbers start at 1, as Megatron's do."""

    mtp_depth: int  # 0 in the main stack
    number: int  # in its stack. 0 for the one layer of a GPT's MTP depth

    @classmethod
    def of(cls, layer: MoELayer) -> "Place":
        number = layer.layer_number
        if not layer.is_mtp_layer:
            past_the_end = number - layer.config.num_layers  # which is how 0.16 numbers its MTP layers
            return cls(past_the_end, 0) if past_the_end > 0 else cls(0, number)
        depths = (getattr(module, "mtp_layer_number", None) for module in layer.router.modules())
        depth = next(filter(None, depths), None)  # only a hybrid stack sets it
        return cls(depth, number) if depth else cls(number, 0)

    @property
    def name(self) -> str:
        """From 0, as in Megatron's logs and in parameters' names."""
        if not self.mtp_depth:
            return str(self.number - 1)
        return f"mtp{self.mtp_depth - 1}" + (f".{self.number - 1}" if self.number else "")


class LoadReader:
    """Reads the layers' running totals without resetting them, so `collect_stats` and this never disturb each other."""

    def __init__(self) -> None:
        self._last_totals: WeakKeyDictionary[object, Any] = WeakKeyDictionary()

    def read(self, layers: Iterable[MoELayer]) -> list[tuple[Place, Load]]:
        """What is new since the last call, of the layers that have run in training mode."""
        numbered = [layer for layer in layers if getattr(layer, "layer_number", None) is not None]
        loads = [(Place.of(layer), self._new_load(layer)) for layer in numbered]
        return [
            (place, load) for place, load in loads if load.tokens_per_expert.any() or load.dropped or load.bytes_sent
        ]

    def _new_load(self, layer: MoELayer) -> Load:
        traffic = traffic_of(layer.token_dispatcher)
        bytes_sent = self._growth(traffic.in_training, traffic.in_training.total) if traffic else None
        router = find_router(layer)
        if router is None:
            return Load(torch.zeros(0, dtype=torch.int64, device="cpu"), 0, bytes_sent, layer.ep_group.size())
        statistics = router.router_parts.statistics
        counts = self._growth(statistics, statistics.training_counts())
        routes = counts[:ROUTES_ASKED_FOR]
        return Load(routes, int(counts[ROUTES_ASKED_FOR] - routes.sum()), bytes_sent, layer.ep_group.size())

    def _growth(self, counter: object, total: Any) -> Any:
        """Of a counter's `total`, a number or a tensor, since it was last read."""
        before = self._last_totals.get(counter, 0)
        self._last_totals[counter] = total
        return total - before


class Settings(NamedTuple):
    log_interval: int = 100  # Megatron's own default
    tensorboard_dir: str | None = None
    save: str | None = None


def _job_settings() -> Settings:
    """Those of the loop that is reporting. It is not imported here: 0.16.1's wheel does not have one."""
    megatron_lm = sys.modules.get("megatron.training.global_vars")
    if config := _bridges_config() or getattr(megatron_lm, GLOBAL_RUN_CONFIG, None):
        return Settings(config.logger.log_interval, config.logger.tensorboard_dir, config.checkpoint.save)
    if args := getattr(megatron_lm, GLOBAL_ARGS, None):
        return Settings(**{field: getattr(args, field) for field in Settings._fields if hasattr(args, field)})
    return Settings()


def _bridges_config() -> Any:
    """Megatron-Bridge keeps its config in no global. Its `training_log`, which is calling, has it as an argument."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "training_log" and frame.f_globals["__name__"].startswith("megatron.bridge."):
            return frame.f_locals.get("config")
    return None


def _default_folder(settings: Settings) -> Path:
    for folder in (settings.tensorboard_dir, settings.save):
        if folder and not is_in_object_store(folder):
            return Path(folder)
    return Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def _tell_writers(record: Record, step: Step) -> None:
    """With tags like those of Megatron's per-layer losses."""
    scalars = {f"moe/{figure}": value for figure, value in of_model(record.layers).items()}
    for figure in Figures._fields:
        scalars |= {f"moe/{figure}_layer_{name}": value for name, value in by_layer(record.layers, figure).items()}
    if step.writer is not None:
        for tag, value in scalars.items():
            step.writer.add_scalar(tag, value, record.step)
    if step.wandb_writer is not None:
        step.wandb_writer.log(scalars, record.step)


def table(record: Record) -> str:
    """A column for each layer, in blocks that fit a wide terminal."""
    names = list(record.layers)
    block_size = math.ceil(len(names) / math.ceil(len(names) / _MAX_LAYERS_PER_BLOCK))
    lines = [f" moekit, {record.span('iteration')} (loads over the mean, bytes per iteration):"]
    for start in range(0, len(names), block_size):
        lines += _block({name: record.layers[name] for name in names[start : start + block_size]})
    return "\n".join(lines)


def _block(layers: dict[str, Figures]) -> list[str]:
    rows = {"MoE layer": list(layers)}
    for figure, title in TITLES.items():
        rows[f"  {title}"] = [short(figure, getattr(each, figure)) for each in layers.values()]
    widths = [max(5, *map(len, column)) for column in zip(*rows.values(), strict=True)]
    return [f"  {title:16} " + " ".join(map(str.rjust, cells, widths)) for title, cells in rows.items()]
