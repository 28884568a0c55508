"""What the all-to-all and all-gather dispatchers have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moekit.kernels.permutation import count_slots
from moekit.router.router import Routing
from moekit.token_dispatcher.base import Delivery, Dispatcher, Parcel
from moekit.token_dispatcher.census import Census, take_census
from moekit.token_dispatcher.collectives import Exchange, Traffic, join_backward, transfer


class Handle(NamedTuple):
    traffic: Traffic
    row_to_token: Tensor
    slot_to_row: Tensor
    num_routes: int  # that this rank receives
    has_backward: bool  # on any rank
    earlier_passes: tuple[Exchange, ...] = ()  # whose rows come first in the parcel. `traffic` moves the rest
    shared_tokens: int = 0  # how many there were, if this rank sends only its share of them (shares.py)


class RemoteDispatcher(Dispatcher):
    """Each run of `slices` ranks of `group` holds the next run of experts, every rank a slice of their width.

    Ranks may hold any number of tokens. They must all have the same `terms`, which are named in the error.
    """

    def __init__(
        self,
        num_experts: int,
        group: dist.ProcessGroup | None,
        backend: str = "auto",
        slices: int = 1,
        terms: dict[str, Any] | None = None,
    ) -> None:
        self.group, self.backend, self.slices = group, backend, slices
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.experts_per_rank = num_experts * slices // self.size
        self.terms = {"num_moe_experts": num_experts, "the dispatcher": type(self).__name__, **(terms or {})}
        self._agreed = False

    def check_agreement(self, device: torch.device) -> None:
        """Only the first time. A rank that has no reason to call this meets it with its first `pack`."""
        if not self._agreed:
            nothing = torch.zeros(self.size, dtype=torch.int64, device=device)
            take_census(self.group, nothing, nothing, (), self.terms)
            self._agreed = True

    def send(self, parcel: Parcel) -> Callable[[], Parcel]:
        rows, routes, handle = parcel
        if earlier := sum(sum(each.sent) for each in handle.earlier_passes):
            rows, routes = rows[earlier:], routes[earlier:]
        # A gradient that is still on its way would hold one more pass's rows while the others are recomputed.
        wait = transfer(handle.traffic, rows, routes, overlap_backward=not handle.earlier_passes)
        return lambda: Parcel(*wait(), handle)  # type: ignore[call-arg]

    def open(self, parcel: Parcel) -> Delivery:
        weights, numbers = parcel.routes.chunk(2, dim=1)
        ids = numbers.long() - (1 + self.rank // self.slices * self.experts_per_rank)
        ids.masked_fill_((ids < 0) | (ids >= self.experts_per_rank), -1)
        return Delivery(parcel.rows, ids, weights, min(parcel.handle.num_routes, ids.numel()), parcel.handle)

    def send_back(self, rows: Tensor, handle: Handle) -> Tensor:
        return transfer(handle.traffic.reversed(), join_backward(rows, handle.has_backward))()[0]

    def _announce(
        self, rows: Tensor, tokens: Tensor, routing: Routing, experts_train: bool, most_rows: int | None
    ) -> tuple[Census, tuple[Tensor, Tensor]]:
        """Tell everyone the `rows` for each rank. Also returns what is to travel: the tokens, and their routes."""
        ids, weights = routing
        routes = count_slots(ids // self.experts_per_rank, self.size // self.slices)  # -1 stays -1
        now = {"hidden_size": tokens.shape[1], "moe_router_topk": ids.shape[1], "max_rows_per_pass": most_rows}
        dtypes = {"the input's dtype": tokens.dtype, "the routing weights' dtype": weights.dtype}
        needs_grad = tokens.requires_grad, weights.requires_grad, experts_train
        routes = routes[:, None].expand(-1, self.slices).flatten()
        census = take_census(self.group, rows, routes, needs_grad, self.terms | now | dtypes)

        # The ids ride beside the weights to save a collective, counted from 1. In fp32 they are exact up to 2²⁴.
        both = torch.cat([weights, (ids + 1).to(weights.dtype)], dim=1)
        return census, (join_backward(tokens, census.tokens_need_grad), join_backward(both, census.weights_need_grad))

    def _handle(self, census: Census, traffic: Traffic, row_to_token: Tensor, slot_to_row: Tensor) -> Handle:
        has_backward = census.tokens_need_grad or census.weights_need_grad or census.experts_need_grad
        return Handle(traffic, row_to_token, slot_to_row, int(census.routes[:, self.rank].sum()), has_backward)
