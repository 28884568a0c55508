"""A model's `LayerStats`: each router's totals together with its layer's traffic, on one rank or over several."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from moekit.distributed.traffic import Traffic
from moekit.router.foreign import ForeignRouter
from moekit.router.load import Load, Ranks, pool
from moekit.router.router import Router
from moekit.router.statistics import LayerStats


class Source(NamedTuple):
    name: str
    pop: Callable[[str], LayerStats]
    gate_loss_names: tuple[str, ...]
    ep_size: int
    device: torch.device
    dispatcher: object  # moekit's, Megatron's, or None for a router on its own and for transformers' dispatchers


def sources_of(model: nn.Module, routers: Mapping[str, Router | ForeignRouter]) -> list[Source]:
    """A router's dispatcher is that of the nearest module around it, since the router may be inside a wrapper."""
    dispatchers: dict[nn.Module, object] = {}
    for module in model.modules():
        if (dispatcher := getattr(module, "token_dispatcher", None)) is not None:
            dispatchers |= dict.fromkeys(module.modules(), dispatcher)
    return [
        _own_source(name, router, dispatchers.get(router))
        if isinstance(router, Router)
        else _foreign_source(name, router)
        for name, router in routers.items()
    ]


def _own_source(name: str, router: Router, dispatcher: object) -> Source:
    statistics = router.router_parts.statistics
    return Source(name, statistics.pop, statistics.gate_loss_names, router.ep_size, router.weight.device, dispatcher)


def _foreign_source(name: str, router: ForeignRouter) -> Source:
    tally = router.tally
    if tally.has_missed_calls:
        tally.has_missed_calls = False
        warnings.warn(
            "collect_stats counts this model's routes from now on. Earlier calls are left out if they were "
            "compiled, or did not run on moekit's experts.",
            stacklevel=4,
        )
    return Source(name, tally.pop, (), router.ep_size, router.experts.down_proj.device, tally.dispatcher)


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
