"""Giving the experts' parameters their gradients in one order, whatever a micro-batch's routes are.

Megatron's DDP and FSDP reduce a bucket as soon as it is complete, and trust all replicas to complete theirs in the
same order. But one replica may lend, or take several passes, while another does not, and backward then reaches the
parameters by other ways. So each also waits for one more node, which runs after all of those.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moekit.distributed.collectives import tied
from moekit.megatron.experts import MegatronExperts
from moekit.moe.overlap import next_turn
from moekit.router.router import Routing
from moekit.token_dispatcher.base import Arrival, LocalExperts, Wrapper
from moekit.token_dispatcher.counts import Counts


class OrderedHandle(NamedTuple):
    inner: Any
    turn: int  # in autograd's order, before anything that `inner` does


class OrderedGradients(Wrapper[OrderedHandle]):
    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Counts | None = None
    ) -> tuple[Arrival, OrderedHandle]:
        turn = torch.compiler.disable(next_turn)() if torch.compiler.is_compiling() else next_turn()
        arrival, handle = self.inner.dispatch(tokens, routing, experts, counts)
        return arrival, OrderedHandle(handle, turn)

    def with_loans(self, experts: LocalExperts, handle: OrderedHandle) -> LocalExperts:
        experts = self.inner.with_loans(experts, handle.inner)
        return experts._replace(compute=partial(_compute, experts, handle.turn))

    def combine(self, rows: Tensor, handle: OrderedHandle) -> Tensor:
        return self.inner.combine(rows, handle.inner)


def _compute(experts: LocalExperts, turn: int, *received: Any) -> Tensor:
    rows = experts.compute(*received)
    return _holding_gradients(rows, experts.module, turn) if torch.is_grad_enabled() else rows


@torch.compiler.disable
def _holding_gradients(rows: Tensor, experts: nn.Module, turn: int) -> Tensor:
    """`rows`, whose backward leaves the gradients of `experts` incomplete until `turn`."""
    # Delayed matrices must stay out of the graph. `backward_dw` gives them their gradients, always in one order.
    delays = isinstance(experts, MegatronExperts) and experts.is_delaying
    parameters = [each for name, each in experts.named_parameters() if not (delays and "weight" in name)]
    link = tied(rows.new_empty(0), *parameters)
    if link.grad_fn is None:
        return rows
    link.grad_fn._set_sequence_nr(turn)  # type: ignore[attr-defined]
    return tied(rows, link)
