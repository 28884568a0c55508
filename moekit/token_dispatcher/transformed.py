"""The dispatcher under `torch.func` and forward-mode AD. Once the plan is made, both its steps are linear maps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moekit.kernels import eager
from moekit.kernels.dispatch import join_routes
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher, DispatchHandle
from moekit.token_dispatcher.base import Arrival, Dispatcher, LocalExperts
from moekit.token_dispatcher.counts import Counts
from moekit.token_dispatcher.local import LocalDispatcher


def for_transforms(dispatcher: Dispatcher) -> Dispatcher:
    if isinstance(dispatcher, AllToAllDispatcher):
        return _Transformed(dispatcher)
    if not isinstance(dispatcher, LocalDispatcher):
        raise NotImplementedError(
            "torch.func and forward-mode AD cannot go through max_rows_per_pass, dispatch_dtype, max_rank_load "
            "or shard's tp."
        )
    return dispatcher


class _Transformed(Dispatcher[DispatchHandle]):
    def __init__(self, inner: AllToAllDispatcher) -> None:
        self.inner = inner

    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Counts | None = None
    ) -> tuple[Arrival, DispatchHandle]:
        inner = self.inner
        with eager.outside_transforms(tokens, *routing) as (plain_tokens, *plain_routing):
            plain = (plain_tokens, Routing(*plain_routing))
            handle = inner.plan(*plain, inner.count(*plain, experts), inner.traffic.counter(experts.module.training))
        outward = self._outward(handle)
        # Whichever of these a rank differentiates, it runs every collective, as other ranks may need it to.
        inputs = [tokens, routing.weights, *experts.layer_parameters()]
        received = inner.unpack(handle, outward(join_routes(*routing), *inputs), outward(tokens, *inputs))
        return lambda: received, handle

    def combine(self, rows: Tensor, handle: DispatchHandle) -> Tensor:
        return self._outward(handle).transposed()(rows)

    def _outward(self, handle: DispatchHandle) -> "_LinearMap":
        inner = self.inner
        return _LinearMap(
            lambda tokens: handle.collective.start(inner.gather_rows(tokens, handle))(),
            lambda rows: inner.sum_by_token(handle.collective.reversed().start(rows)(), handle),
        )


class _LinearMap:
    def __init__(self, function: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.transpose = transpose

    def __call__(self, x: Tensor, *tied_to: Tensor) -> Tensor:
        return _Apply.apply(x, self, *tied_to)

    def transposed(self) -> "_LinearMap":
        return _LinearMap(self.transpose, self.function)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, linear: _LinearMap, *tied_to: Tensor) -> Tensor:
        return linear.function(x.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.linear = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.linear.transposed()(grad), *(None for _ in ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor | None) -> Tensor:
        return ctx.linear(tangent)
