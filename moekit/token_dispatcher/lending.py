"""Lending hot experts: a rank with too many routes has some computed by others, on copies of its experts.

The routing stays as it is, and only a route's address changes: `rank · E + slot`, where a rank's borrowed experts have
the slots after its own. A dispatcher for that larger set of experts then does the rest.
"""

import dataclasses
import warnings
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.distributed.placement import ExpertPlacement
from moekit.kernels.permutation import count_slots
from moekit.kernels.permutation_ops import sort_slots
from moekit.router.router import Routing
from moekit.token_dispatcher.base import Arrival, Dispatcher, LocalExperts, Wrapper
from moekit.token_dispatcher.counts import Counts
from moekit.token_dispatcher.loan_plan import Loan, own_ends, plan_loans, runs_of
from moekit.token_dispatcher.loans import Loans
from moekit.token_dispatcher.two_level import TwoLevelDispatcher

_CANNOT_LEND = -1  # in place of the checksum of which parameters train


class LendingHandle(NamedTuple):
    inner: Any
    loans: Loans | None  # None on a step that is balanced as it is


class LendingDispatcher(Wrapper[LendingHandle]):
    """`build` makes a dispatcher for a placement, with room for some extra counts.

    Each expert's load travels with the usual counts. Only a step that lends has to count again, with a second sync.
    """

    def __init__(
        self,
        build: Callable[[ExpertPlacement, int], Dispatcher],
        placement: ExpertPlacement,
        max_rank_load: float,
        backend: str,
    ) -> None:
        super().__init__(build(placement, placement.num_experts + 1))
        self.placement = placement
        self.max_rank_load = max_rank_load
        self.backend = backend
        self.readdressed = build(with_room_to_borrow(placement), 0)
        self.readdressed.innermost.traffic = self.traffic

    def count(self, tokens: Tensor, routing: Routing, experts: LocalExperts, *extra: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.count)(tokens, routing, experts)
        loads = count_slots(routing.expert_ids, self.placement.num_experts)
        trains = zlib.crc32(bytes(each.requires_grad for each in experts.module.parameters()))
        state = loads.new_full((1,), trains if experts.can_lend else _CANNOT_LEND)
        return self.inner.count(tokens, routing, experts, loads, state)

    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Counts | None = None
    ) -> tuple[Arrival, LendingHandle]:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.dispatch)(tokens, routing, experts, counts)
        sent = self.traffic.counter(experts.module.training)
        if counts is None:
            counts = self.count(tokens, routing, experts)
        counts = self.innermost.read(tokens, routing, counts, sent)
        routes_by_source = counts.extra[:, -self.placement.num_experts - 1 : -1]
        states = set(counts.extra[:, -1].tolist())
        plan = plan_loans(routes_by_source.sum(0), self._nodes(), self.max_rank_load)
        if plan and _CANNOT_LEND in states:
            warnings.warn(
                "max_rank_load lends nothing while a rank's experts have a hook, a patch or a wrapper that a copy "
                "would skip. The results are the same, and the load stays uneven.",
                stacklevel=1,
            )
            plan = []
        if not plan:
            arrival, handle = self.inner.dispatch(tokens, routing, experts, counts)
            return arrival, LendingHandle(handle, None)

        loans = Loans.under(plan, routes_by_source.sum(0), self.placement, self.group, sent, len(states) > 1)
        addresses = readdress(routing.expert_ids, plan, routes_by_source, self.placement, self.backend)
        arrival, handle = self.readdressed.dispatch(tokens, Routing(addresses, routing.weights), _with(loans, experts))
        return arrival, LendingHandle(handle, loans)

    def with_loans(self, experts: LocalExperts, handle: LendingHandle) -> LocalExperts:
        return experts if handle.loans is None else _with(handle.loans, experts)

    def combine(self, rows: Tensor, handle: LendingHandle) -> Tensor:
        return (self.inner if handle.loans is None else self.readdressed).combine(rows, handle.inner)

    def _nodes(self) -> np.ndarray:
        """Of each expert-parallel rank."""
        if isinstance(self.innermost, TwoLevelDispatcher):
            return self.innermost.nodes.of_rank[:: self.placement.tp_size]
        return np.zeros(self.placement.ep_size, dtype=int)


def readdress(
    expert_ids: Tensor, plan: list[Loan], routes_by_source: np.ndarray, placement: ExpertPlacement, backend: str
) -> Tensor:
    """[T, k] -> [T, k]. A route's place, when this rank's are sorted by expert, says which run it is in."""
    runs = runs_of(routes_by_source.sum(0), placement.ep_size, plan)
    table = np.stack(
        [own_ends(runs, routes_by_source, placement.rank), runs.ranks * placement.num_experts + runs.slots]
    )
    ends, addresses = torch.from_numpy(table).to(expert_ids.device, non_blocking=True)
    places = sort_slots(expert_ids, placement.num_experts, backend).slot_to_row.long()
    return addresses[torch.searchsorted(ends, places, right=True)].masked_fill(places < 0, -1)


def with_room_to_borrow(placement: ExpertPlacement) -> ExpertPlacement:
    """A rank has a slot for each of the E experts, so that one set of compiled kernels serves every plan."""
    return dataclasses.replace(placement, num_experts=placement.num_experts * placement.ep_size)


def _with(loans: Loans, experts: LocalExperts) -> LocalExperts:
    return experts._replace(compute=partial(experts.compute, loans=loans))
