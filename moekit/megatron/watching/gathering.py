"""Each layer's figures over a whole job.

The collectives depend on the job's groups alone, and never on the layers that a rank has. A stage may be dense, and
a model that is no longer used is freed on each rank at another time.
"""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from moekit.distributed.traffic import ByteCounter
from moekit.io.figures import Figures
from moekit.kernels.totals import ROUTES_ASKED_FOR
from moekit.megatron.layer import MoELayer
from moekit.router.collection import traffic_of
from moekit.router.controls import routers_of
from moekit.router.load import Load, Ranks, pool
from moekit.router.statistics import RunningStats


class Place(NamedTuple):
    """Where a layer is in its model. Both numbers start at 1, as Megatron's do."""

    mtp_depth: int  # 0 in the main stack
    number: int  # in its stack. 0 for the one layer of a GPT's MTP depth

    @classmethod
    def of(cls, layer: MoELayer) -> "Place":
        number = layer.layer_number
        if not layer.is_mtp_layer:
            past_the_end = number - layer.config.num_layers  # which is how 0.16.1 numbers its MTP layers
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
        self._counts: WeakKeyDictionary[RunningStats, Tensor] = WeakKeyDictionary()
        self._bytes: WeakKeyDictionary[ByteCounter, int] = WeakKeyDictionary()

    def read(self, layers: Iterable[MoELayer]) -> list[tuple[Place, Load]]:
        """What is new since the last call, of the layers that have run in training mode."""
        numbered = [layer for layer in layers if getattr(layer, "layer_number", None) is not None]
        loads = [(Place.of(layer), self._new_load(layer)) for layer in numbered]
        return [
            (place, load) for place, load in loads if load.tokens_per_expert.any() or load.dropped or load.bytes_sent
        ]

    def _new_load(self, layer: MoELayer) -> Load:
        traffic = traffic_of(layer.token_dispatcher)
        bytes_sent = self._new_bytes(traffic.in_training) if traffic else None
        router = next(iter(routers_of(layer).values()), None)
        if router is None:
            return Load(torch.zeros(0, dtype=torch.int64, device="cpu"), 0, bytes_sent, layer.ep_group.size())
        counts = self._new_counts(router.router_parts.statistics)
        routes = counts[:ROUTES_ASKED_FOR]
        return Load(routes, int(counts[ROUTES_ASKED_FOR] - routes.sum()), bytes_sent, layer.ep_group.size())

    def _new_counts(self, statistics: RunningStats) -> Tensor:
        before = self._counts.get(statistics, 0)
        self._counts[statistics] = statistics.training_counts()
        return self._counts[statistics] - before

    def _new_bytes(self, counter: ByteCounter) -> int:
        before = self._bytes.get(counter, 0)
        self._bytes[counter] = counter.total
        return counter.total - before


class Gathered(NamedTuple):
    layers: dict[str, Figures]  # in the model's order
    any_rank_has_layers: bool  # even ones that have not run


def gather(own: list[tuple[Place, Load]], has_layers: bool, ranks: Ranks) -> Gathered:
    """All ranks call it, and all get the same result."""
    needs = [
        has_layers,
        max((place.mtp_depth for place, _ in own), default=0),
        max((place.number for place, _ in own), default=0),
        max((max(len(load.tokens_per_expert), load.ep_size) for _, load in own), default=0),
    ]
    any_has_layers, last_depth, last_number, width = ranks.largest(torch.tensor(needs, device="cpu")).tolist()
    if not width:
        return Gathered({}, bool(any_has_layers))
    rows_per_depth = last_number + 1
    by_row = [(place.mtp_depth * rows_per_depth + place.number, load) for place, load in own]
    pooled = pool(by_row, (last_depth + 1) * rows_per_depth, width, ranks)
    return Gathered({Place(*divmod(row, rows_per_depth)).name: each.figures for row, each in pooled.items()}, True)
