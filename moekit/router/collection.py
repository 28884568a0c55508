"""From the routers' totals and the dispatchers' traffic to each layer's figures, on one rank or over many.

A replica is a set of ranks that hold each expert once between them, and that send their tokens only to each other.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.distributed.placement import ExpertPlacement
from moekit.distributed.traffic import Traffic
from moekit.io.figures import DEAD, Figures
from moekit.router.statistics import LayerStats


class Load(NamedTuple):
    tokens_per_expert: Tensor  # [E] int64, on the CPU. Empty where the router is not moekit's
    dropped: int
    bytes_sent: int | None
    ep_size: int

    def routes_per_owner(self) -> Tensor:
        """[ep_size] int64."""
        counts = self.tokens_per_expert
        placement = ExpertPlacement(len(counts), ep_size=self.ep_size)
        owners = placement.expert_to_owner(torch.arange(len(counts), device="cpu"))
        return counts.new_zeros(self.ep_size).index_add_(0, owners, counts)

    def figures(self, max_rank_load: float | None = None) -> Figures:
        """By default the ranks are loaded by these routes alone."""
        counts = self.tokens_per_expert
        routes = int(counts.sum())
        dropped_share = self.dropped / (routes + self.dropped) if routes + self.dropped else None
        if not routes:
            return Figures(dropped_share=dropped_share, bytes_sent=self.bytes_sent)
        loads = counts.double() * len(counts) / routes
        return Figures(
            max_expert_load=float(loads.max()),
            max_rank_load=max_rank_load or int(self.routes_per_owner().max()) * self.ep_size / routes,
            dead_experts=int((loads < DEAD).sum()),
            dropped_share=dropped_share,
            bytes_sent=self.bytes_sent,
        )


class Ranks(NamedTuple):
    replica: ProcessGroup | None  # this rank's. None for a rank that is alone
    dimensions: Sequence[ProcessGroup]  # a reduction over each of these in turn covers all the ranks
    device: torch.device

    def largest(self, table: Tensor) -> Tensor:
        return self._reduced(table, self.dimensions, dist.ReduceOp.MAX)

    def sum(self, table: Tensor) -> Tensor:
        return self._reduced(table, self.dimensions, dist.ReduceOp.SUM)

    def sum_in_replica(self, table: Tensor) -> Tensor:
        return self._reduced(table, [] if self.replica is None else [self.replica], dist.ReduceOp.SUM)

    def _reduced(self, table: Tensor, groups: Sequence[ProcessGroup], op: dist.ReduceOp.RedOpType) -> Tensor:
        table = table.to(self.device, copy=True)
        for group in groups:
            if group.size() > 1:
                dist.all_reduce(table, op, group)
        return table.cpu()


class Pooled(NamedTuple):
    load: Load  # summed over the ranks
    figures: Figures


def pool(own: Iterable[tuple[int, Load]], num_rows: int, width: int, ranks: Ranks) -> Mapping[int, Pooled]:
    """Add up the loads that have the same row, on all ranks. Only the rows that some rank has come back.

    The ranks must agree on `num_rows`, and on a `width` of at least each E and `ep_size`, and on nothing else.
    What they send has that size, however many they are.
    """
    per_expert = torch.zeros(num_rows, width, dtype=torch.int64, device="cpu")
    per_owner = torch.zeros_like(per_expert)
    totals = per_expert.new_zeros(num_rows, 2)  # dropped routes and bytes
    facts = per_expert.new_zeros(num_rows, 3)  # E, ep_size, and whether the bytes are known
    for row, load in own:
        num_experts = len(load.tokens_per_expert)
        per_expert[row, :num_experts] += load.tokens_per_expert
        per_owner[row, : load.ep_size] += load.routes_per_owner()
        totals[row] += totals.new_tensor([load.dropped, load.bytes_sent or 0])
        facts[row] = facts[row].maximum(facts.new_tensor([num_experts, load.ep_size, load.bytes_sent is not None]))

    per_owner = ranks.sum_in_replica(per_owner)
    replica_routes = per_owner.sum(1)
    holds_layer = (facts[:, 1] > 0) | (replica_routes > 0)  # a rank with only padding may have given no load
    # Each rank adds its replica's routes, so those over the number of ranks are the mean replica's.
    sums = ranks.sum(torch.column_stack([per_expert, totals, replica_routes, holds_layer]))
    maxima = ranks.largest(torch.column_stack([facts, per_owner.amax(1)]))

    pooled = {}
    for row in sums[:, -1].nonzero().flatten().tolist():
        dropped, bytes_sent, routes, num_ranks = sums[row, width:].tolist()
        num_experts, ep_size, knows_bytes, most_routes = maxima[row].tolist()
        load = Load(sums[row, :num_experts].clone(), dropped, bytes_sent if knows_bytes else None, ep_size)
        max_rank_load = most_routes * ep_size * num_ranks / max(routes, 1)
        pooled[row] = Pooled(load, load.figures(max_rank_load))
    return pooled


class Source(NamedTuple):
    """One layer, as `collect_stats` needs it, whoever's router it has."""

    name: str
    pop: Callable[[str], LayerStats]
    gate_loss_names: tuple[str, ...]
    ep_size: int
    device: torch.device
    dispatcher: object  # moekit's, Megatron's, or None for a router on its own and for transformers' dispatchers


def traffic_of(dispatcher: object) -> Traffic | None:
    """None unless the dispatcher is moekit's."""
    return getattr(dispatcher, "traffic", None)


def pop_own(source: Source) -> LayerStats:
    stats = source.pop(source.name)
    traffic = traffic_of(source.dispatcher)
    load = Load(stats.tokens_per_expert, stats.dropped, traffic.pop() if traffic else None, source.ep_size)
    return dataclasses.replace(stats, **load.figures()._asdict())


def pop_over(sources: list[Source], group: ProcessGroup) -> list[LayerStats]:
    """Layers with the same expert-parallel group, which is usually all of them, share their collectives."""
    by_replica: dict[ProcessGroup | None, list[Source]] = {}
    for source in sources:
        by_replica.setdefault(_replica(source, group), []).append(source)
    results: dict[str, LayerStats] = {}
    for replica, alike in by_replica.items():
        ranks = Ranks(replica, [group], alike[0].device)
        results |= {stats.name: stats for stats in _pop_alike(alike, ranks)}
    return [results[source.name] for source in sources]


def _replica(source: Source, group: ProcessGroup) -> ProcessGroup | None:
    if source.dispatcher is None:  # nothing says where the experts are, so `group` is taken to hold them once
        return group if source.ep_size > 1 else None
    replica = getattr(source.dispatcher, "group" if traffic_of(source.dispatcher) else "tp_ep_group")
    members = [] if replica is None else dist.get_process_group_ranks(replica)
    if missing := sorted(set(members) - set(dist.get_process_group_ranks(group))):
        raise ValueError(
            f"collect_stats needs a group with all the ranks that a layer's experts are spread over, "
            f"but this one lacks {missing}. Pass the expert-parallel group, or a larger one."
        )
    return replica


def _pop_alike(sources: list[Source], ranks: Ranks) -> list[LayerStats]:
    own = [pop_own(source) for source in sources]
    loads = [
        Load(stats.tokens_per_expert, stats.dropped, stats.bytes_sent, source.ep_size)
        for stats, source in zip(own, sources, strict=True)
    ]
    width = max(len(load.tokens_per_expert) for load in loads)
    pooled = pool(enumerate(loads), len(loads), width, ranks)
    return [
        dataclasses.replace(
            stats,
            tokens_per_expert=pooled[row].load.tokens_per_expert,
            dropped=pooled[row].load.dropped,
            **pooled[row].figures._asdict(),
        )
        for row, stats in enumerate(_with_mean_losses(own, sources, ranks))
    ]


def _with_mean_losses(own: list[LayerStats], sources: list[Source], ranks: Ranks) -> list[LayerStats]:
    """The means are over the ranks that have losses."""
    names = [source.gate_loss_names for source in sources]
    table = torch.zeros(len(own), 3 + max(map(len, names)), dtype=torch.float64, device="cpu")
    for row, stats in zip(table, own, strict=True):
        if stats.aux_loss is not None:
            values = [1, stats.aux_loss, stats.z_loss, *stats.gate_losses.values()]
            row[: len(values)] = row.new_tensor(values)

    results = []
    for stats, gate_names, (num_ranks, *sums) in zip(own, names, ranks.sum(table).tolist(), strict=True):
        if num_ranks:
            aux_loss, z_loss, *others = (each / num_ranks for each in sums)
            gate_losses = dict(zip(gate_names, others, strict=False))
            stats = dataclasses.replace(stats, aux_loss=aux_loss, z_loss=z_loss, gate_losses=gate_losses)
        results.append(stats)
    return results
