"""Which ranks take over routes from the busiest. It is a pure function of the counts, so all ranks find the same.

With three ranks of two experts each, and `max_rank_load=1.25`:

    routes by expert   [9, 3]   [7, 4]   [1, 0]
    load               12       11       1         the mean is 8, so the cap is 10
    loans              expert 0 has 2 of its routes computed on rank 2, and expert 2 has 1
    load               10       10       4

Here a rank is an expert-parallel one, with all of its slices.
"""

from typing import NamedTuple

import numpy as np


class Loan(NamedTuple):
    expert: int
    borrower: int
    routes: int


def plan_loans(routes: np.ndarray, nodes: np.ndarray, max_rank_load: float) -> list[Loan]:
    """`routes` [E] are each expert's, from all ranks, and `nodes` [ranks] has each rank's node. The loans are sorted.

    Only the routes above the cap move. The busiest rank lends its busiest expert to the rank with the most room, which
    makes for few copies. The ranks of a node settle what they can among themselves first. Ties go to the lower number.
    """
    at_home = routes.reshape(len(nodes), -1).copy()
    loads = at_home.sum(1)
    surplus = loads - _caps(loads, max_rank_load)
    if surplus.max() <= 0:
        return []
    loans = []
    neighbourhoods = [np.flatnonzero(nodes == node) for node in np.unique(nodes)]
    for ranks in (*neighbourhoods, np.arange(len(nodes))):
        while True:
            lender = ranks[surplus[ranks].argmax()]
            borrower = ranks[surplus[ranks].argmin()]
            expert = at_home[lender].argmax()
            moved = min(surplus[lender], -surplus[borrower], at_home[lender, expert])
            if moved <= 0:
                break
            at_home[lender, expert] -= moved
            surplus[lender] -= moved
            surplus[borrower] += moved
            loans.append(Loan(int(lender * at_home.shape[1] + expert), int(borrower), int(moved)))
    return sorted(loans)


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
    slots: np.ndarray  # the expert's number on that rank, where borrowed ones follow its own


def runs_of(routes: np.ndarray, num_ranks: int, loans: list[Loan]) -> Runs:
    """An expert's runs are in the order of their ranks, as its routes are, so that many stay near their source."""
    experts_per_rank = len(routes) // num_ranks
    at_home = routes.copy()
    next_slot = [experts_per_rank] * num_ranks
    runs = []
    for expert, borrower, moved in loans:
        at_home[expert] -= moved
        runs.append((expert, borrower, next_slot[borrower], moved))
        next_slot[borrower] += 1
    runs += [(expert, *divmod(expert, experts_per_rank), size) for expert, size in enumerate(at_home.tolist())]
    _, ranks, slots, sizes = np.array(sorted(runs)).T
    return Runs(sizes.cumsum(), ranks, slots)


def own_ends(runs: Runs, routes_by_source: np.ndarray, source: int) -> np.ndarray:
    """`runs.ends` among the routes of one `source` alone. `routes_by_source` is [sources, E]."""
    own = routes_by_source[source]
    totals = routes_by_source.sum(0)
    starts = totals.cumsum() - totals + routes_by_source[:source].sum(0)  # of its routes to each expert
    experts = np.searchsorted(starts, runs.ends, side="right").clip(min=1) - 1  # the last that has begun by then
    return (own.cumsum() - own)[experts] + (runs.ends - starts[experts]).clip(0, own[experts])
