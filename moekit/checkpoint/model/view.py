"""The one view that every format is read into and written from: whole tensors, by name, still on disk."""

import math
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from moekit.checkpoint.model.names import NESTED, expert_of, layer_of, of_experts
from moekit.checkpoint.model.splits import Split, Unknown
from moekit.checkpoint.model.tiled import Tiled
from moekit.io.messages import RunError

Format = Literal["torch", "torch_dist", "hf"]
Home = Literal["first", "last", "every"]  # the stages that hold a tensor which is in no layer
ByPlace = dict[tuple[int | None, int | None], list[tuple[int, str]]]  # by layer and expert: positions and names
Advance = Callable[[float], None]  # takes the number of bytes just written
MAX_RANKS = 2**16
MASTER = "master"  # the optimizer's fp32 copy of a weight
SCHEDULER_KEYS = ("opt_param_scheduler", "lr_scheduler")  # today's, and that of older Megatrons


@dataclass(frozen=True)
class Hints:
    """What the user knows, and a checkpoint may not say."""

    args: Mapping[str, Any] = field(default_factory=dict)  # add to the saved arguments, or replace them
    splits: Mapping[str, str | int | None] = field(default_factory=dict)  # a name's end: 0, "0:2" or None
    allow_classes: Collection[str] = ()
    ignore_copies: bool = False


class Rank(NamedTuple):
    tp: int = 0
    pp: int = 0
    ep: int = 0


@dataclass(frozen=True)
class Layout:
    """The layers of each pipeline stage, and the ranks that have a file in the per-rank format."""

    stage_layers: tuple[int, ...]  # of each chunk, in the layers' order: chunk c is on stage c % pp
    tp: int = 1
    ep: int = 1
    etp: int = 1
    virtual_stages: int = 1

    def __post_init__(self) -> None:
        if self.pp * math.lcm(self.tp, self.etp * self.ep) > MAX_RANKS:
            raise RunError(f"{self} is over the limit of {MAX_RANKS:,} model-parallel ranks.")

    @property
    def pp(self) -> int:
        return len(self.stage_layers) // self.virtual_stages

    def __str__(self) -> str:
        virtual = f" × {self.virtual_stages} virtual" if self.virtual_stages > 1 else ""
        expert_tp = f", expert TP {self.etp}" if self.etp != self.tp else ""
        layers = ",".join(map(str, self.stage_layers))
        return f"TP {self.tp}, PP {self.pp}{virtual} (layers {layers}), EP {self.ep}{expert_tp}"

    def chunks(self, stage: int) -> range:
        return range(stage, len(self.stage_layers), self.pp)

    def layers(self, chunk: int) -> range:
        return range(sum(self.stage_layers[:chunk]), sum(self.stage_layers[: chunk + 1]))

    def ranks(self) -> list[Rank]:
        """A file is named for a TP and an EP rank, but not every pair of those occurs."""
        processes = range(math.lcm(self.tp, self.etp * self.ep))
        return sorted({self.rank_of(process, stage) for process in processes for stage in range(self.pp)})

    def rank_of(self, process: int, stage: int) -> Rank:
        """Its `tp` also encodes the expert TP rank, so it can exceed the TP size if expert TP does not divide that."""
        return Rank(process % math.lcm(self.tp, self.etp), stage, process // self.etp % self.ep)

    def leaders(self, experts: bool) -> list[Rank]:
        """The first rank of each data-parallel group, which saves that group's distributed optimizer."""
        processes = range(self.etp * self.ep if experts else self.tp)
        return [self.rank_of(process, stage) for stage in range(self.pp) for process in processes]

    def folder(self, rank: Rank) -> str:
        stage = f"_{rank.pp:03d}" * (self.pp > 1)
        expert = f"_{rank.ep:03d}" * (self.ep > 1)
        return f"mp_rank_{rank.tp:02d}{stage}{expert}"

    def shard(self, name: str, rank: Rank) -> tuple[int, int]:
        """Which of a tensor's shards `rank` holds, and how many there are."""
        if not of_experts(name):
            return rank.tp % self.tp, self.tp
        if expert_of(name) is not None:
            return rank.tp % self.etp, self.etp
        return rank.ep * self.etp + rank.tp % self.etp, self.ep * self.etp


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
    write: Callable[[Path, Advance], object]

    @staticmethod
    def text(name: str, text: str) -> "Output":
        return Output(name, 0, lambda path, advance: path.write_text(text, encoding="utf-8"))

    @staticmethod
    def copy(name: str, source: Path) -> "Output":
        def write(path: Path, advance: Advance) -> None:
            shutil.copyfile(source, path)
            advance(path.stat().st_size)

        return Output(name, source.stat().st_size, write)
