"""The expert-parallel dispatcher: a token crosses the network once per destination rank.

The receiver runs all of its experts that the token chose, sums their weighted outputs and returns one row.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moekit.kernels.permutation import Permutation, count_slots
from moekit.kernels.permutation_ops import permute, sort_slots, unpermute
from moekit.router.router import Routing
from moekit.token_dispatcher.collectives import AllToAll, Traffic, join_backward
from moekit.token_dispatcher.delivery import Delivery


class Handle(NamedTuple):
    traffic: Traffic
    row_to_token: Tensor  # [rows sent]
    slot_to_row: Tensor  # [T, destinations per token]
    has_backward: bool  # on any rank


class Announcement(NamedTuple):
    """What each rank has told this one in the exchange of counts. Every field has an entry per rank."""

    rows: tuple[int, ...]
    routes: tuple[int, ...]
    tokens_need_grad: tuple[int, ...]
    weights_need_grad: tuple[int, ...]
    experts_need_grad: tuple[int, ...]


class AllToAllDispatcher:
    """Rank r holds the r-th run of `num_experts / group.size()` experts. Ranks may hold any number of tokens."""

    def __init__(self, num_experts: int, group: dist.ProcessGroup, backend: str = "auto") -> None:
        self.group, self.backend = group, backend
        self.experts_per_rank = num_experts // group.size()

    def dispatch(self, tokens: Tensor, routing: Routing, experts_train: bool = True) -> Delivery:
        """Send `tokens` [T, H] to their experts' ranks. `experts_train`: whether this rank's need gradients."""
        ids, weights = routing
        ranks = ids // self.experts_per_rank  # -1 stays -1
        permutation = Permutation(*sort_slots(_distinct(ranks, self.group.size()), self.group.size(), self.backend))

        needs_grad = (tokens.requires_grad, weights.requires_grad, experts_train)
        sent, heard = self._exchange_counts(permutation.group_sizes(), ranks, needs_grad)
        permutation = permutation._replace(row_to_slot=permutation.row_to_slot[: sum(sent)])
        handle = Handle(
            Traffic(self.group, sent, heard.rows),
            permutation.row_to_token(),
            permutation.slot_to_row,
            has_backward=any(heard.tokens_need_grad + heard.weights_need_grad + heard.experts_need_grad),
        )

        # The ids ride beside the weights to save a collective. In fp32 they are exact up to 2²⁴.
        routes = torch.cat([weights, ids.to(weights.dtype)], dim=1)
        outgoing = (
            permute(join_backward(tensor, any(needs)), handle.row_to_token, handle.slot_to_row, self.backend)
            for tensor, needs in ((tokens, heard.tokens_need_grad), (routes, heard.weights_need_grad))
        )
        rows, routes = AllToAll.apply(handle.traffic, *outgoing)

        weights, ids = routes.chunk(2, dim=1)
        local_ids = ids.long() - self.group.rank() * self.experts_per_rank
        local_ids.masked_fill_((local_ids < 0) | (local_ids >= self.experts_per_rank), -1)
        return Delivery(rows, local_ids, weights, sum(heard.routes), handle)

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        """Return the experts' `rows` [R, H] to the ranks they came from, and sum them by token [T, H]."""
        (returned,) = AllToAll.apply(handle.traffic.reversed(), join_backward(rows, handle.has_backward))
        return unpermute(returned, handle.row_to_token, handle.slot_to_row, self.backend)

    def _exchange_counts(
        self, rows: Tensor, ranks: Tensor, needs_grad: tuple[bool, ...]
    ) -> tuple[tuple[int, ...], Announcement]:
        """The forward pass's one exchange of counts and one host sync. Returns `rows` as numbers too."""
        routes = count_slots(ranks, self.group.size())
        flags = [torch.full_like(routes, need and torch.is_grad_enabled()) for need in needs_grad]
        told = torch.stack([rows.long(), routes, *flags], dim=1)
        heard = torch.empty_like(told)
        dist.all_to_all_single(heard, told, group=self.group)
        sent, *fields = map(tuple, torch.cat([told[:, :1], heard], dim=1).T.tolist())
        return sent, Announcement(*fields)


def _distinct(ranks: Tensor, num_ranks: int) -> Tensor:
    """Each token's ranks [T, k] without repeats, padded with -1: [[2, 0, 2]] -> [[2, 0, -1]]."""
    ordered = ranks.sort(dim=1, descending=True).values
    ordered[:, 1:].masked_fill_(ordered[:, 1:] == ordered[:, :-1], -1)
    return ordered.sort(dim=1, descending=True).values[:, :num_ranks]
