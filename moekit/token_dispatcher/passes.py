"""Dropless routing in bounded memory: the rows travel in several passes, and only one pass is kept for backward.

dealing.py cuts the rows into passes. The pass that is kept runs last, as any layer's single pass does, so that backward
frees it first. `dispatch` runs the earlier ones, each while the next one travels, and they run again in backward.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.distributed.collectives import Collective, Wait, start_transfer
from moekit.kernels.dispatch import join_routes
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher, DispatchHandle
from moekit.token_dispatcher.base import Arrival, LocalExperts, Wrapper
from moekit.token_dispatcher.counts import Counts
from moekit.token_dispatcher.dealing import deal
from moekit.token_dispatcher.quantised import Quantised, refuse_second_derivative

_NOT_THEIR_OWN = (
    "max_rows_per_pass cannot recompute experts whose parameters are swapped by PEFT's target_parameters, or whose "
    "hook trains a tensor that is not one of their parameters. "
    "Register that tensor on layer.experts, or unset max_rows_per_pass."
)


class PassesHandle(NamedTuple):
    last_pass: DispatchHandle  # whose maps cover the rows of all passes
    earlier_results: Tensor | None  # the rows that have come back already


class _Pass(NamedTuple):
    size: int  # the rows that this rank sends
    for_routes: Collective
    for_rows: Collective  # and for their gradients


class BoundedPasses(Wrapper[PassesHandle]):
    """`inner`, with no rank receiving more than `max_rows` rows at once. With `quantised` they travel as FP8."""

    inner: AllToAllDispatcher

    def __init__(self, inner: AllToAllDispatcher, max_rows: int, quantised: bool = False) -> None:
        super().__init__(inner)
        self.runs_experts = True
        self.max_rows = max_rows
        self.quantised = quantised

    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Counts | None = None
    ) -> tuple[Arrival, PassesHandle]:
        inner = self.inner
        if counts is None:
            counts = inner.count(tokens, routing, experts)
        counts = inner.read(tokens, routing, counts, self.traffic.counter(experts.module.training))
        handle, collectives, sizes = deal(inner, tokens, routing, experts, counts, self.max_rows)
        *earlier, last = map(self._pass, sizes, collectives)
        routes, rows = inner.pack(tokens, join_routes(*routing), handle)

        start = sum(sizes[:-1])
        kept = (routes[start:], rows[start:]) if start else (routes, rows)
        # A gradient that is still on its way would hold one more pass's rows while the others are recomputed.
        wait = start_transfer([last.for_routes, last.for_rows], *kept, overlap_backward=not earlier)
        results = self._run_earlier(earlier, rows, routes, experts, handle) if earlier else None
        return lambda: inner.unpack(handle, *wait()), PassesHandle(handle._replace(collective=last.for_rows), results)

    def combine(self, rows: Tensor, handle: PassesHandle) -> Tensor:
        results = self.inner.return_rows(rows, handle.last_pass)
        if self.quantised and results.requires_grad:
            results.register_hook(refuse_second_derivative)
        if handle.earlier_results is not None:
            results = torch.cat([handle.earlier_results, results])
        return self.inner.sum_by_token(results, handle.last_pass)

    def _pass(self, size: int, collective: Collective) -> _Pass:
        return _Pass(size, collective, Quantised(collective, self.inner.backend) if self.quantised else collective)

    def _run_earlier(
        self, passes: list[_Pass], rows: Tensor, routes: Tensor, experts: LocalExperts, handle: DispatchHandle
    ) -> Tensor:
        """The results that come back for the first `rows` [S, H] and `routes` [S, 2k], which `passes` move."""

        def compute(rows: Tensor, routes: Tensor) -> Tensor:
            return experts.compute(*self.inner.unpack(handle, routes, rows))

        anchor = rows.new_empty(0).requires_grad_(bool(handle.counts.needs_grad))  # every rank has to join in backward
        parameters = [each for each in experts.module.parameters() if each.requires_grad]
        same_draws = experts.replay_draws(rows.device)
        return _RecomputedPasses.apply(rows, routes, passes, compute, experts.module, same_draws, anchor, *parameters)


class _RecomputedPasses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        routes: Tensor,
        passes: Sequence[_Pass],
        compute: Callable[[Tensor, Tensor], Tensor],
        experts: nn.Module,
        same_draws: Callable[[], AbstractContextManager],
        anchor: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(rows, routes)
        ctx.passes = passes
        ctx.compute = compute
        ctx.states = list(map(_State.of, experts.modules()))
        ctx.same_draws = same_draws
        ctx.parameters = parameters
        device = rows.device.type
        ctx.autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        return _round_trips(passes, lambda *received: [compute(*received)], rows, routes)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("max_rows_per_pass has no second derivative. Unset it.")
        rows, routes = ctx.saved_tensors
        needs = ctx.needs_input_grad[:2]  # of those two
        totals: list[Tensor | None] = [None] * len(ctx.parameters)

        def recompute(rows: Tensor, routes: Tensor, grad: Tensor) -> Sequence[Tensor]:
            leaves = [each.requires_grad_() for each, need in zip((rows, routes), needs, strict=True) if need]
            with torch.enable_grad(), ctx.autocast:
                output = ctx.compute(rows, routes)  # even with nothing to train here, since it may have collectives
                if not output.requires_grad:
                    return []
                edge = torch.autograd.graph.get_gradient_edge(output)
            del output
            wanted = [*leaves, *ctx.parameters]
            grads = torch.autograd.grad([edge], wanted + _anchors(edge.node, wanted), grad, allow_unused=True)
            grads = grads[: len(wanted)]
            if any(each is None for each in grads):  # even an idle expert has a gradient
                raise RuntimeError(_NOT_THEIR_OWN)
            for index, part in enumerate(grads[len(leaves) :]):
                total = totals[index]
                totals[index] = part if total is None else total.add_(part)
            return grads[: len(leaves)]

        with ctx.same_draws(), _back_in(ctx.states), _without_hooks(ctx.parameters):
            results = iter(_round_trips(ctx.passes, recompute, rows, routes, grad))
        in_last_pass = len(rows) - len(grad)
        drows, droutes = (F.pad(next(results), (0, 0, 0, in_last_pass)) if need else None for need in needs)
        return drows, droutes, None, None, None, None, None, *totals


class _State(NamedTuple):
    """What a module computes with. `shard` and transformers put local tensors there only for the length of a call."""

    module: nn.Module
    kind: type  # which a parametrization changes
    parameters: dict[str, Any]
    buffers: dict[str, Any]

    @classmethod
    def of(cls, module: nn.Module) -> "_State":
        return cls(module, type(module), dict(module._parameters), dict(module._buffers))

    def restore(self) -> None:
        self.module._parameters.update(self.parameters)
        self.module._buffers.update(self.buffers)


@contextmanager
def _back_in(states: Sequence[_State]) -> Iterator[None]:
    if any(type(each.module) is not each.kind for each in states):
        raise RuntimeError(_NOT_THEIR_OWN)
    later = [_State.of(each.module) for each in states]
    try:
        for each in states:
            each.restore()
        yield
    finally:
        for each in later:
            each.restore()


@contextmanager
def _without_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """A gradient's hooks are to run once, on the sum over all passes."""
    tables = [(each._backward_hooks, dict(each._backward_hooks)) for each in parameters if each._backward_hooks]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def _anchors(root: Any, known: list[Tensor]) -> list[Tensor]:
    """The other leaves of a graph, which only make a rank join its collectives.

    A hook on the experts may bring in one that trains, and the earlier passes have no way to its gradient.
    """
    anchors = []
    seen = {root, *(each.grad_fn for each in known)}
    waiting = [root]
    known_ids = set(map(id, known))
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable") and id(node.variable) not in known_ids:
            if node.variable.numel():
                raise RuntimeError(_NOT_THEIR_OWN)
            anchors.append(node.variable)
        fresh = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= fresh
        waiting += fresh
    return anchors


def _round_trips(passes: Sequence[_Pass], work: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """Send each pass's part of `tensors`, apply `work` to what arrives, and return its results to the senders.

    The tensors are the rows, the routes, and in backward the gradient.
    """
    starts = _start_each(passes, tensors)
    coming = next(starts)
    results = []
    for each in passes:
        received = [wait() for wait in coming]
        coming = next(starts, [])
        # The way back does not overlap the next pass, which would then run beside one more pass's rows.
        going = [each.for_routes.reversed().start(output) for output in work(*received)]
        del received
        results.append([wait() for wait in going])
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _start_each(passes: Sequence[_Pass], tensors: Sequence[Tensor]) -> Iterator[list[Wait]]:
    start = 0
    for size, for_routes, for_rows in passes:
        ways = zip((for_rows, for_routes, for_rows), tensors, strict=False)
        yield [collective.start(tensor[start : start + size]) for collective, tensor in ways]
        start += size
