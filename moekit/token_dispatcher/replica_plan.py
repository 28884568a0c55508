"""Replicas of hot experts: which ranks take over routes from the busiest, and where each route then goes.

The plan is a pure function of the counts, so all ranks find the same. With three ranks of two experts each, and
`max_rank_load=1.25`:

    routes by expert   [9, 3]   [7, 4]   [1, 0]
    load               12       11       1         the mean is 8, so the cap is 10
    replicas           on rank 2: one of expert 0 for 2 routes, and one of expert 2 for 1 route
    load               10       10       4

The routing stays as it is, and only a route's address changes: `rank · E + slot`, where a rank's replicas have the
slots after its own experts. Here a rank is an expert-parallel one, with all of its slices.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.distributed.placement import ExpertPlacement
from moekit.kernels.permute.permutation import sort_slots


class Replica(NamedTuple):
    expert: int
    rank: int  # that computes on it
    routes: int


def plan_replicas(routes: np.ndarray, nodes: np.ndarray, max_rank_load: float) -> list[Replica]:
    """`routes` [E] are each expert's, from all ranks, and `nodes` [ranks] has each rank's node. The plan is sorted.

    Only the routes above the cap move. The busiest rank's busiest expert is replicated on the rank with the most room,
    which makes for few replicas. The ranks of a node settle what they can among themselves first.
    Ties go to the lower number.
    """
    at_owner = routes.reshape(len(nodes), -1).copy()
    loads = at_owner.sum(1)
    surplus = loads - _caps(loads, max_rank_load)
    if surplus.max() <= 0:
        return []
    replicas = []
    neighbourhoods = [np.flatnonzero(nodes == node) for node in np.unique(nodes)]
    for ranks in (*neighbourhoods, np.arange(len(nodes))):
        while True:
            source = ranks[surplus[ranks].argmax()]
            target = ranks[surplus[ranks].argmin()]
            expert = at_owner[source].argmax()
            moved = min(surplus[source], -surplus[target], at_owner[source, expert])
            if moved <= 0:
                break
            at_owner[source, expert] -= moved
            surplus[source] -= moved
            surplus[target] += moved
            replicas.append(Replica(int(source * at_owner.shape[1] + expert), int(target), int(moved)))
    return sorted(replicas)


def _caps(loads: np.ndarray, max_rank_load: float) -> np.ndarray | int:
    """The most routes that each rank may compute."""
    total = int(loads.sum())
    share, remainder = divmod(total, len(loads))
    if max_rank_load > 1:
        return max(int(max_rank_load * total / len(loads)), share + bool(remainder))
    caps = np.full_like(loads, share)  # these add up to the total, so every rank ends at its cap
    caps[np.argsort(-loads, kind="stable")[:remainder]] += 1
    return caps


class Runs(NamedTuple):
    """Every route, in the order (expert, source rank, token), as runs that each have one place to go."""

    ends: np.ndarray  # running totals
    ranks: np.ndarray  # which computes the run
    slots: np.ndarray  # the expert's number on that rank, where replicas follow its own


def runs_of(routes: np.ndarray, num_ranks: int, replicas: list[Replica]) -> Runs:
    """An expert's runs are in the order of their ranks, as its routes are, so that many stay near their source."""
    experts_per_rank = len(routes) // num_ranks
    at_owner = routes.copy()
    next_slot = [experts_per_rank] * num_ranks
    runs = []
    for expert, target, moved in replicas:
        at_owner[expert] -= moved
        runs.append((expert, target, next_slot[target], moved))
        next_slot[target] += 1
    runs += [(expert, *divmod(expert, experts_per_rank), size) for expert, size in enumerate(at_owner.tolist())]
    _, ranks, slots, sizes = np.array(sorted(runs)).T
    return Runs(sizes.cumsum(), ranks, slots)


def own_ends(runs: Runs, routes_by_source: np.ndarray, source: int) -> np.ndarray:
    """`runs.ends` among the routes of one `source` alone. `routes_by_source` is [sources, E]."""
    own = routes_by_source[source]
    totals = routes_by_source.sum(0)
    starts = totals.cumsum() - totals + routes_by_source[:source].sum(0)  # of its routes to each expert
    experts = np.searchsorted(starts, runs.ends, side="right").clip(min=1) - 1  # the last that has begun by then
    return (own.cumsum() - own)[experts] + (runs.ends - starts[experts]).clip(0, own[experts])


def with_replica_slots(placement: ExpertPlacement) -> ExpertPlacement:
    """A rank has a slot for each of the E experts, so that one set of compiled kernels serves every plan."""
    return dataclasses.replace(placement, num_experts=placement.num_experts * placement.ep_size)


def readdress(
    expert_ids: Tensor, plan: list[Replica], routes_by_source: np.ndarray, placement: ExpertPlacement, backend: str
) -> Tensor:
    """Ids [T, k] -> addresses [T, k]. A route's place, when this rank's are sorted by expert, says which run has it."""
    runs = runs_of(routes_by_source.sum(0), placement.ep_size, plan)
    table = np.stack(
        [own_ends(runs, routes_by_source, placement.rank), runs.ranks * placement.num_experts + runs.slots]
    )
    ends, addresses = torch.from_numpy(table).to(expert_ids.device, non_blocking=True)
    places = sort_slots(expert_ids, placement.num_experts, backend).slot_to_row.long()
    return addresses[torch.searchsorted(ends, places, right=True)].masked_fill(places < 0, -1)
