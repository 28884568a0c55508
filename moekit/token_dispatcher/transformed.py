"""The dispatcher under `torch.func` and forward-mode AD. Once the plan is made, both its steps are linear maps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moekit.distributed.traffic import ByteCounter
from moekit.kernels import eager
from moekit.kernels.permute.owners import join_routes
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher, DispatchHandle
from moekit.token_dispatcher.base import Dispatcher, PendingDispatch
from moekit.token_dispatcher.counts import Counts


class TransformedDispatcher(Dispatcher[DispatchHandle]):
    """`inner` counts and plans on plain values, outside the transform."""

    def __init__(self, inner: AllToAllDispatcher) -> None:
        self.inner = inner
        self.group = inner.group
        self.traffic = inner.traffic

    def count(self, tokens: Tensor, routing: Routing, experts_train: bool, *extra: Tensor) -> Tensor:
        with eager.outside_transforms(tokens, *routing) as (plain_tokens, *plain_routing):
            return self.inner.count(plain_tokens, Routing(*plain_routing), experts_train)

    def plan(self, tokens: Tensor, routing: Routing, counts: Counts | None, sent: ByteCounter) -> DispatchHandle:
        with eager.outside_transforms(tokens, *routing) as (plain_tokens, *plain_routing):
            return self.inner.plan(plain_tokens, Routing(*plain_routing), counts, sent)

    def dispatch(self, tokens: Tensor, routing: Routing, handle: DispatchHandle) -> PendingDispatch:
        outward = self._outward(handle)
        routes = outward(join_routes(*routing))
        rows = outward(tokens, routing.weights)  # every collective must lead back to the weights
        return lambda: self.inner.unpack(handle, routing.expert_ids.shape[1], routes, rows)

    def combine(self, rows: Tensor, handle: DispatchHandle) -> Tensor:
        return self._outward(handle).transposed()(rows)

    def _outward(self, handle: DispatchHandle) -> "_LinearMap":
        inner = self.inner
        return _LinearMap(
            lambda tokens: handle.collective.start(inner.gather_rows(tokens, handle))(),
            lambda rows: inner.sum_by_token(handle.collective.reversed().start(rows)(), handle),
        )


def tied_under_transforms(tensor: Tensor, *others: Tensor) -> Tensor:
    """`collectives.tied`, in a form that the transforms accept."""
    return _LinearMap(torch.clone, torch.clone)(tensor, *others)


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
