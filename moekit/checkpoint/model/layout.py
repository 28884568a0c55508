"""Parallel layouts: the layers of each pipeline stage, and the ranks that have a file in the per-rank format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from moekit.checkpoint.model.names import expert_of, of_experts
from moekit.io.messages import RunError

MAX_RANKS = 2**16
# Megatron's `HybridModel` takes its pipeline stages from this argument. In `*E|*E/*E`, each letter is a layer, a bar
# ends a stage, and what follows a slash is an MTP depth.
HYBRID_PATTERN = "hybrid_layer_pattern"
HYBRID_PATTERN_NAMES = (HYBRID_PATTERN, "hybrid_override_pattern")  # the second is its older name


class Rank(NamedTuple):
    tp: int = 0
    pp: int = 0
    ep: int = 0


@dataclass(frozen=True)
class Layout:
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


def even_stages(layers: int, chunks: int) -> tuple[int, ...]:
    if layers % chunks:
        raise RunError(f"{layers} layers do not divide into {chunks} even stages. Give --stage-layers, such as 3,2,2.")
    return (layers // chunks,) * chunks


def hybrid_pattern(args: Mapping[str, Any]) -> str | None:
    pattern = next(filter(None, map(args.get, HYBRID_PATTERN_NAMES)), None)
    if not isinstance(pattern, str | None):
        raise RunError(
            f"{HYBRID_PATTERN} is {pattern!r}, but should have a letter for each layer. Correct it with --arg."
        )
    return pattern


def hybrid_stages(args: Mapping[str, Any]) -> list[int] | None:
    """None if there is no pattern, or if it has no bars."""
    stages = (hybrid_pattern(args) or "").partition("/")[0].split("|")
    return list(map(len, stages)) if len(stages) > 1 else None


def with_hybrid_stages(pattern: str, stages: Sequence[int]) -> str:
    layers, slash, depths = pattern.replace("|", "").partition("/")
    if len(layers) != sum(stages):
        raise RunError(
            f"{HYBRID_PATTERN} has {len(layers)} layers, but the model has {sum(stages)}. Correct it with --arg."
        )
    return "|".join(layers[start:end] for start, end in pairwise((0, *accumulate(stages)))) + slash + depths
