"""Dropless routing in bounded memory: the rows travel in several passes, and only one pass is kept for backward.

The rows bound for a rank are dealt to the passes in turn, like cards, so each pass has its share of every sender's.
The pass that is kept runs last, as any layer's single pass does, so that backward frees it first. `dispatch` runs
the earlier ones, each while the next one travels, and they run again in backward.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.distributed.collectives import AllToAll, Wait, start_transfer
from moekit.distributed.traffic import ByteCounter
from moekit.kernels.dispatch import join_routes
from moekit.router.batch import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher, DispatchHandle
from moekit.token_dispatcher.base import Arrival, Dispatcher, LocalExperts
from moekit.token_dispatcher.counts import TokenCounts

_NOT_THEIR_OWN = (
    "max_rows_per_pass cannot recompute experts whose parameters are swapped around their call, as functional_call and "
    "fully_shard(layer.experts) do, or whose hook trains a tensor that is not one of their parameters. "
    "Shard the whole layer, register that tensor on layer.experts, or unset max_rows_per_pass."
)


class PassesHandle(NamedTuple):
    last_pass: DispatchHandle  # whose maps cover the rows of all passes
    earlier_results: Tensor | None  # the rows that have come back already


class BoundedPasses(Dispatcher[PassesHandle]):
    """`inner`, with no rank receiving more than `max_rows` rows at once."""

    def __init__(self, inner: AllToAllDispatcher, max_rows: int) -> None:
        self.inner = inner
        self.max_rows = max_rows
        self.group = inner.group
        self.traffic = inner.traffic

    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Tensor | None = None
    ) -> tuple[Arrival, PassesHandle]:
        inner = self.inner
        sent = self.traffic.counter(experts.module.training)
        handle = inner.plan(tokens, routing, inner.count(tokens, routing, experts), sent)
        num_passes = count_passes(handle.counts, self.max_rows)
        earlier: list[AllToAll] = []
        if num_passes > 1:
            *earlier, last = self._deal(handle.counts, num_passes, sent)
            handle = self._order_by_pass(handle, num_passes)._replace(collective=last)
        routes, rows = inner.pack(tokens, join_routes(*routing), handle)

        start = sum(sum(each.send_counts) for each in earlier)
        kept = (routes[start:], rows[start:]) if start else (routes, rows)
        # A gradient that is still on its way would hold one more pass's rows while the others are recomputed.
        wait = start_transfer(handle.collective, *kept, overlap_backward=not earlier)
        results = self._run_earlier(earlier, rows, routes, experts, handle) if earlier else None
        return lambda: inner.unpack(handle, *wait()), PassesHandle(handle, results)

    def combine(self, rows: Tensor, handle: PassesHandle) -> Tensor:
        results = self.inner.return_rows(rows, handle.last_pass)
        if handle.earlier_results is not None:
            results = torch.cat([handle.earlier_results, results])
        return self.inner.sum_by_token(results, handle.last_pass)

    def count(self, tokens: Tensor, routing: Routing, experts: LocalExperts) -> Tensor:
        raise ValueError("max_rows_per_pass needs the layer's own forward, and cannot run in stages.")

    def check_agreement(self, device: torch.device, training: bool | None = None) -> None:
        self.inner.check_agreement(device, training)

    def _deal(self, counts: TokenCounts, num_passes: int, sent: ByteCounter) -> list[AllToAll]:
        """This rank's traffic in each pass."""
        rank = self.inner.placement.rank
        ends = counts.rows.cumsum(0)  # of each source's run, among all the rows for a destination
        passes = np.arange(num_passes)[:, None]

        def in_each_pass(ends: np.ndarray, sizes: np.ndarray) -> list[list[int]]:
            """How many of the places from `ends - sizes` up to `ends` have each pass's remainder."""
            return ((passes - ends + sizes) // num_passes - (passes - ends) // num_passes).tolist()

        send_counts = in_each_pass(ends[rank], counts.rows[rank])
        receive_counts = in_each_pass(ends[:, rank], counts.rows[:, rank])
        return [AllToAll(self.group, out, back, sent) for out, back in zip(send_counts, receive_counts, strict=True)]

    def _order_by_pass(self, handle: DispatchHandle, num_passes: int) -> DispatchHandle:
        """From rows by destination to rows by pass and then by destination."""
        placement = self.inner.placement
        sent_so_far = handle.counts.table[: placement.rank + 1, : placement.num_ranks]
        ends = sent_so_far[-1].cumsum(0)
        rows = torch.arange(len(handle.row_to_token), dtype=torch.int32, device=ends.device)
        shift = sent_so_far.sum(0) - ends  # from a row here to its place among all the rows for its destination
        pass_of_row = (rows + shift[torch.searchsorted(ends, rows, right=True)]) % num_passes
        new_to_old = pass_of_row.argsort(stable=True)
        old_to_new = F.pad(torch.empty_like(rows).scatter_(0, new_to_old, rows), (0, 1), value=-1)
        return handle._replace(row_to_token=handle.row_to_token[new_to_old], slot_to_row=old_to_new[handle.slot_to_row])

    def _run_earlier(
        self, passes: list[AllToAll], rows: Tensor, routes: Tensor, experts: LocalExperts, handle: DispatchHandle
    ) -> Tensor:
        """The results that come back for the first `rows` [S, H] and `routes` [S, 2k], which `passes` move."""

        def compute(rows: Tensor, routes: Tensor) -> Tensor:
            return experts.compute(*self.inner.unpack(handle, routes, rows))

        anchor = rows.new_empty(0).requires_grad_(bool(handle.counts.needs_grad))  # every rank has to join in backward
        parameters = [each for each in experts.module.parameters() if each.requires_grad]
        same_draws = experts.replay_draws(rows.device)
        return _RecomputedPasses.apply(rows, routes, passes, compute, same_draws, anchor, *parameters)


def count_passes(counts: TokenCounts, max_rows: int) -> int:
    """Every rank finds the same number."""
    for_rows = -(-int(counts.rows.sum(0).max()) // max_rows)
    if for_rows <= 1:
        return 1
    # A popular rank's rows also have more routes each, and Z has a row for each route.
    routes = counts.routes.sum(0)
    return max(for_rows, int(np.ceil(routes.max() / max(routes.mean(), max_rows))))


class _RecomputedPasses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        routes: Tensor,
        passes: Sequence[AllToAll],
        compute: Callable[[Tensor, Tensor], Tensor],
        same_draws: Callable[[], AbstractContextManager],
        anchor: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(rows, routes)
        ctx.passes = passes
        ctx.compute = compute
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
            if not (leaves or ctx.parameters):
                return []
            with torch.enable_grad(), ctx.autocast:
                edge = torch.autograd.graph.get_gradient_edge(ctx.compute(rows, routes))  # the output can go
            _check_leaves(edge.node, [*leaves, *ctx.parameters])
            grads = torch.autograd.grad([edge], [*leaves, *ctx.parameters], grad, allow_unused=True)
            if any(each is None for each in grads):  # even an idle expert has a gradient
                raise RuntimeError(_NOT_THEIR_OWN)
            for index, part in enumerate(grads[len(leaves) :]):
                total = totals[index]
                totals[index] = part if total is None else total.add_(part)
            return grads[: len(leaves)]

        with ctx.same_draws(), _without_hooks(ctx.parameters):
            results = iter(_round_trips(ctx.passes, recompute, rows, routes, grad))
        in_last_pass = len(rows) - len(grad)
        drows, droutes = (F.pad(next(results), (0, 0, 0, in_last_pass)) if need else None for need in needs)
        return drows, droutes, None, None, None, None, *totals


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


def _check_leaves(root: Any, known: list[Tensor]) -> None:
    """A hook on the experts may bring in a tensor that trains, and the earlier passes have no way to its gradient."""
    seen = {root}
    waiting = [root]
    known_ids = set(map(id, known))
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable") and node.variable.numel() and id(node.variable) not in known_ids:
            raise RuntimeError(_NOT_THEIR_OWN)
        fresh = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= fresh
        waiting += fresh


def _round_trips(passes: Sequence[AllToAll], work: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """Send each pass's rows of `tensors`, apply `work` to what arrives, and return its results to the senders."""
    starts = _start_each(passes, tensors)
    coming = next(starts)
    results = []
    for all_to_all in passes:
        received = [wait() for wait in coming]
        coming = next(starts, [])
        # The way back does not overlap the next pass, which would then run beside one more pass's rows.
        going = [all_to_all.reversed().start(output) for output in work(*received)]
        del received
        results.append([wait() for wait in going])
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _start_each(passes: Sequence[AllToAll], tensors: Sequence[Tensor]) -> Iterator[list[Wait]]:
    start = 0
    for all_to_all in passes:
        end = start + sum(all_to_all.send_counts)
        yield [all_to_all.start(tensor[start:end]) for tensor in tensors]
        start = end
