"""The expert-parallel dispatcher: a token crosses the network once per destination rank.

The receiver runs all of its experts that the token chose, sums their weighted outputs and returns one row.
S is the number of rows that a rank sends, and R the number that it receives. A route is a (token, expert) pair.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.distributed.collectives import AllToAll, Collective, join_backward, start_transfer, transfer
from moekit.distributed.placement import ExpertPlacement
from moekit.distributed.traffic import ByteCounter, Traffic
from moekit.kernels import backends, eager
from moekit.kernels.dispatch import join_routes
from moekit.kernels.permutation_ops import permute, sort_slots, unpermute
from moekit.router.router import Routing
from moekit.token_dispatcher.base import Arrival, Dispatcher, LocalExperts, Received
from moekit.token_dispatcher.counts import CallForm, CountExchange, Counts, NeedsGrad, TokenCounts

# On a CPU, copying this many bytes of a rank's rows costs about as much as starting a collective.
_MAX_COALESCED_BYTES = 2**20


class DispatchHandle(NamedTuple):
    counts: TokenCounts
    collective: Collective  # that takes the rows out. Reversed, it brings the results back
    row_to_token: Tensor  # [S]
    slot_to_row: Tensor  # [T, n]: each token's rows, padded with -1
    top_k: int


class AllToAllDispatcher(Dispatcher[DispatchHandle]):
    """The ranks of `group` may hold any number of tokens. If they differ in `must_agree`, all raise.

    `counting_group` has the same ranks. With a communicator of its own, counting need not wait behind other rows.
    """

    def __init__(
        self,
        placement: ExpertPlacement,
        group: ProcessGroup | None,
        backend: str = "auto",
        must_agree: Callable[[], dict[str, Any]] = dict,
        counting_group: ProcessGroup | None = None,
        extra_counts: int = 0,
    ) -> None:
        self.placement = placement
        self.group = group if placement.num_ranks > 1 else None
        self.backend = backend
        self.traffic = Traffic()
        own_terms = {"num_moe_experts": placement.num_experts, "the dispatcher": type(self).__name__}
        self.count_exchange = CountExchange(
            self.group and (counting_group or self.group), own_terms, must_agree, extra_counts
        )
        self.counts_length = self.count_exchange.length

    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Counts | None = None
    ) -> tuple[Arrival, DispatchHandle]:
        if counts is None:
            counts = self.count(tokens, routing, experts)
        routes = join_routes(*routing)
        handle = self.plan(tokens, routing, counts, self.traffic.counter(experts.module.training))
        payload = self.pack(tokens, routes, handle, coalesce=_should_coalesce(tokens, routing, handle.counts))
        wait = start_transfer(handle.collective, *payload)
        return lambda: self.unpack(handle, *wait()), handle

    def combine(self, rows: Tensor, handle: DispatchHandle) -> Tensor:
        return self.sum_by_token(self.return_rows(rows, handle), handle)

    # The steps of those two, in order.

    def count(self, tokens: Tensor, routing: Routing, experts: LocalExperts, *extra: Tensor) -> Tensor:
        """Tell every rank how many rows and routes this one has for each."""
        eager.refuse_export("ep_group or max_rows_per_pass")
        counts = [*self.for_each_rank(tokens, routing), *extra]
        return self.count_exchange.start(
            counts, self.needs_grad(tokens, routing, experts), CallForm.of(tokens, routing)
        )

    def for_each_rank(self, tokens: Tensor, routing: Routing) -> tuple[Tensor, ...]:
        """The rows [ranks] and the routes [ranks]. Only the tokens that have an expert on a rank go there."""
        by_owner = self._kernels(routing.expert_ids).count_by_owner(routing.expert_ids, self.placement)
        return self.placement.for_each_rank(by_owner).unbind()

    def needs_grad(self, tokens: Tensor, routing: Routing, experts: LocalExperts) -> int:
        if not torch.is_grad_enabled():
            return 0
        of_inputs = NeedsGrad.TOKENS * tokens.requires_grad + NeedsGrad.WEIGHTS * routing.weights.requires_grad
        return of_inputs or NeedsGrad.EXPERTS * experts.need_grad()

    def destinations(self, expert_ids: Tensor) -> Tensor:
        """[T, k] -> [T, n]: each rank that a token goes to, once. Any place may hold a -1."""
        return self.placement.owner_to_ranks(self._kernels(expert_ids).distinct_owners(expert_ids, self.placement))

    def read(self, tokens: Tensor, routing: Routing, counts: Counts, sent: ByteCounter) -> TokenCounts:
        """Wait for the counts, unless a wrapper has."""
        if isinstance(counts, TokenCounts):
            return counts
        return self.count_exchange.read(counts, CallForm.of(tokens, routing), sent)

    def most_rows(self, counts: TokenCounts) -> int:
        """That any rank receives."""
        return int(counts.rows.sum(0).max())

    def plan(self, tokens: Tensor, routing: Routing, counts: Counts, sent: ByteCounter) -> DispatchHandle:
        """Sort the tokens by destination, and only then wait for the `counts`."""
        permutation = sort_slots(self.destinations(routing.expert_ids), self.placement.num_ranks, self.backend)
        token_counts = self.read(tokens, routing, counts, sent)
        send_counts = token_counts.rows[self.placement.rank].tolist()
        receive_counts = token_counts.rows[:, self.placement.rank].tolist()
        return DispatchHandle(
            token_counts,
            AllToAll(self.group, send_counts, receive_counts, sent),
            permutation.row_to_token(sum(send_counts)),
            permutation.slot_to_row,
            top_k=routing.expert_ids.shape[1],
        )

    def pack(self, tokens: Tensor, routes: Tensor, handle: DispatchHandle, coalesce: bool = False) -> list[Tensor]:
        """What travels: routes [S, 2k] and rows [S, H], or with `coalesce` both in one tensor.

        The routes go first. On a GPU with one hardware queue, a second transfer holds up the kernels behind it until
        the first has ended.
        """
        routes = join_backward(routes, NeedsGrad.WEIGHTS in handle.counts.needs_grad)
        tokens = join_backward(tokens, NeedsGrad.TOKENS in handle.counts.needs_grad)
        per_token = [torch.cat([routes, tokens], dim=1)] if coalesce else [routes, tokens]
        return [self.gather_rows(each, handle) for each in per_token]

    def gather_rows(self, per_token: Tensor, handle: DispatchHandle) -> Tensor:
        """[T, n] -> [S, n]."""
        return permute(per_token, handle.row_to_token, handle.slot_to_row, self.backend)

    def unpack(self, handle: DispatchHandle, routes: Tensor, rows: Tensor | None = None) -> Received:
        """On the receiver: `routes` [R, 2k] and `rows` [R, H], or both in `routes`."""
        k = handle.top_k
        if rows is None:
            parts = routes.split_with_sizes([2 * k, routes.shape[1] - 2 * k], dim=1)
            routes, rows = (part.clone() for part in parts)  # a hook on the experts may reshape them, or write to them
        expert_ids, weights = self._kernels(routes, k).split_routes(routes, self.placement)
        num_routes = int(handle.counts.routes[:, self.placement.rank].sum())
        return Received(rows, expert_ids, weights, min(num_routes, expert_ids.numel()))

    def return_rows(self, rows: Tensor, handle: DispatchHandle) -> Tensor:
        """The experts' outputs [R, H] go back the way that the rows came -> [S, H]."""
        return transfer(handle.collective.reversed(), join_backward(rows, bool(handle.counts.needs_grad)))

    def sum_by_token(self, rows: Tensor, handle: DispatchHandle) -> Tensor:
        """[S, H] -> [T, H]."""
        return unpermute(rows, handle.row_to_token, handle.slot_to_row, self.backend)

    def check_agreement(self, device: torch.device, training: bool | None = None) -> None:
        sent = ByteCounter() if training is None else self.traffic.counter(training)  # a first check is only set-up
        self.count_exchange.check_agreement(device, training, sent)

    def _kernels(self, per_slot: Tensor, k: int | None = None) -> ModuleType:
        return backends.for_dispatch(self.backend, per_slot, self.placement, k or per_slot.shape[1])


def _should_coalesce(tokens: Tensor, routing: Routing, counts: TokenCounts) -> bool:
    """Whether rows and routes share one collective. All ranks find the same answer."""
    if not tokens.is_cpu or tokens.dtype != routing.weights.dtype:
        return False
    if (NeedsGrad.TOKENS in counts.needs_grad) != (NeedsGrad.WEIGHTS in counts.needs_grad):
        return False  # or backward would carry a gradient that nobody wants
    mean_rows = counts.rows.sum() // len(counts.rows)
    return mean_rows * tokens.shape[1] * tokens.itemsize <= _MAX_COALESCED_BYTES
