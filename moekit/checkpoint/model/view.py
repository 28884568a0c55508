"""The one view that every format is read into and written from: whole tensors, by name, still on disk."""

import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from moekit.checkpoint.model.layout import Layout, Rank
from moekit.checkpoint.model.names import NESTED, expert_of, layer_of
from moekit.checkpoint.model.splits import Split, Unknown
from moekit.checkpoint.model.tiled import Tiled

Format = Literal["torch", "torch_dist", "hf"]
ByPlace = dict[tuple[int | None, int | None], list[tuple[int, str]]]  # by layer and expert: positions and names
MASTER = "master"  # the optimizer's fp32 copy of a weight
SCHEDULER_KEYS = ("opt_param_scheduler", "lr_scheduler")  # today's, and that of older Megatrons


@dataclass(frozen=True)
class Hints:
    """What the user knows, and a checkpoint may not say."""

    args: Mapping[str, Any] = field(default_factory=dict)  # add to the saved arguments, or replace them
    splits: Mapping[str, str | int | None] = field(default_factory=dict)  # a name's end: 0, "0:2" or None
    allow_classes: Collection[str] = ()
    ignore_copies: bool = False


class Home(Enum):
    """Which stages hold a tensor that is in no layer."""

    FIRST = "first"
    LAST = "last"
    EVERY = "every"


class Traits(NamedTuple):
    spelling: str  # in the per-rank format, with global ids
    split: Split | Unknown
    home: Home | None = None
    dist_name: str | None = None  # how a `torch_dist` source spelt it


class Role(NamedTuple):
    """What decides a parameter's group in Megatron's optimizers."""

    own_lr: bool
    no_decay: bool


@dataclass(frozen=True)
class Optimizer:
    kind: Literal["plain", "mixed-precision", "distributed"]
    tensors: dict[str, dict[str, Tiled]]  # "master", "exp_avg" and so on, each by its weight's name
    groups: dict[Role, dict[str, Any]]  # their settings, with the step count if the optimizer keeps it there
    step: Any = None  # if it is kept with each parameter instead: a number, or a tensor of one
    extras: dict[str, Any] = field(default_factory=dict)  # the loss scaler
    buffer_keys: dict[Any, Any] = field(default_factory=dict)  # how distrib_optim.pt names each dtype's buffer
    is_unaligned: bool = False  # the flat buffers of 2023

    @property
    def steps_taken(self) -> int | None:
        for step in (self.step, *(group.get("step") for group in self.groups.values())):
            if step is not None:
                return int(step.load().item() if isinstance(step, Tiled) else step)
        return None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    format: Format
    layout: Layout
    args: dict[str, Any]  # Megatron's, by its names
    weights: dict[str, Tiled]  # in the model's order. A tied head is not among them
    traits: dict[str, Traits]  # of the weights and the extra states
    is_tied: bool
    iteration: int | None = None  # None for a release
    extra_states: dict[str, dict[Rank, Any]] = field(default_factory=dict)  # by the TP and EP rank that saved each
    optimizer: Optimizer | None = None
    optimizer_problem: str | None = None  # why the state that the checkpoint has is not in `optimizer`
    rng: dict[Rank, Any] = field(default_factory=dict)
    common: dict[str, Any] = field(default_factory=dict)  # the scheduler and all else that every rank has
    run_config: dict[str, Any] | None = None
    side_files: dict[str, Path] = field(default_factory=dict)  # by their paths within the iteration's folder
    notes: tuple[str, ...] = ()

    @cached_property
    def num_experts(self) -> int:
        found = max((expert + 1 for expert in map(expert_of, self.weights) if expert is not None), default=0)
        return found or self.args.get("num_experts") or 0

    @cached_property
    def is_nested(self) -> bool:
        return any(each.spelling.startswith(NESTED) for each in self.traits.values())

    @cached_property
    def has_mtp(self) -> bool:
        return any(name.startswith("mtp.") for name in self.weights)

    @cached_property
    def weights_by_place(self) -> ByPlace:
        return _by_place(self.weights)

    @cached_property
    def extra_states_by_place(self) -> ByPlace:
        return _by_place(self.extra_states)


def _by_place(names: Iterable[str]) -> ByPlace:
    places: ByPlace = {}
    for position, name in enumerate(names):
        places.setdefault((layer_of(name), expert_of(name)), []).append((position, name))
    return places


class Output(NamedTuple):
    """A file that is still to be written."""

    name: str
    nbytes: int
    write: Callable[[Path, Callable[[float], None]], object]  # takes the file's path, and reports progress in bytes

    @staticmethod
    def text(name: str, text: str) -> "Output":
        return Output(name, 0, lambda path, advance: path.write_text(text, encoding="utf-8"))

    @staticmethod
    def copy(name: str, source: Path) -> "Output":
        def write(path: Path, advance: Callable[[float], None]) -> None:
            shutil.copyfile(source, path)
            advance(path.stat().st_size)

        return Output(name, source.stat().st_size, write)
