"""FP8 on the wire. Rows that go out to the experts are quantised: x in forward, and dY in backward.

The sums that come home keep the tokens' dtype. So the results are those of the plain dispatcher for an x and a dY
that were rounded beforehand. kernels/fp8.py has the format.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.distributed.collectives import Collective, Wait, join_backward, start_transfer
from moekit.kernels import backends
from moekit.kernels.dispatch import join_routes
from moekit.kernels.permutation_ops import unpermute
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher, DispatchHandle
from moekit.token_dispatcher.base import Arrival, LocalExperts, Wrapper
from moekit.token_dispatcher.counts import Counts, NeedsGrad


class Quantised(NamedTuple):
    """`outward`, carrying FP8. With the two maps it takes tokens [T, H], and reversed it returns their sums."""

    outward: Collective
    backend: str
    row_to_token: Tensor | None = None
    slot_to_row: Tensor | None = None
    homeward: bool = False

    def reversed(self) -> "Quantised":
        return self._replace(homeward=not self.homeward)

    def start(self, rows: Tensor) -> Wait:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.start)(rows)
        if self.homeward:
            return self._start_home(rows)
        kernels = backends.for_fp8(self.backend, rows, gathers=self.row_to_token is not None)
        width = rows.shape[1]
        dtype = rows.dtype
        wait = self.outward.start(kernels.quantise_rows(rows, self.row_to_token))
        return lambda: kernels.restore_rows(wait(), width, dtype)

    def _start_home(self, rows: Tensor) -> Wait:
        wait = self.outward.reversed().start(rows)
        if self.row_to_token is None:
            return wait
        return lambda: unpermute(wait(), self.row_to_token, self.slot_to_row, self.backend)


class QuantisedDispatcher(Wrapper[DispatchHandle]):
    """`inner`, with its rows quantised as they are gathered. The routing weights travel as they are."""

    inner: AllToAllDispatcher

    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Counts | None = None
    ) -> tuple[Arrival, DispatchHandle]:
        inner = self.inner
        if counts is None:
            counts = inner.count(tokens, routing, experts)
        handle = inner.plan(tokens, routing, counts, self.traffic.counter(experts.module.training))
        needs_grad = handle.counts.needs_grad
        routes = inner.gather_rows(join_backward(join_routes(*routing), NeedsGrad.WEIGHTS in needs_grad), handle)
        tokens = join_backward(tokens, NeedsGrad.TOKENS in needs_grad)
        quantised = Quantised(handle.collective, inner.backend, handle.row_to_token, handle.slot_to_row)
        wait = start_transfer([handle.collective, quantised], routes, tokens)
        return lambda: inner.unpack(handle, *wait()), handle

    def combine(self, rows: Tensor, handle: DispatchHandle) -> Tensor:
        return _Combine.apply(join_backward(rows, bool(handle.counts.needs_grad)), handle, self.inner)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, handle: DispatchHandle, inner: AllToAllDispatcher) -> Tensor:
        ctx.save_for_backward(handle.row_to_token)  # so that a checkpoint's recompute gets this far on every rank
        ctx.outward = handle.collective
        ctx.backend = inner.backend
        return inner.sum_by_token(handle.collective.reversed().start(rows)(), handle)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        return Quantised(ctx.outward, ctx.backend, *ctx.saved_tensors).start(dy)(), None, None


def refuse_second_derivative(*_: object) -> None:
    """To be called in backward, where only `create_graph` leaves gradients on."""
    if torch.is_grad_enabled():
        raise NotImplementedError("dispatch_dtype='fp8' has no second derivative. Unset it.")
