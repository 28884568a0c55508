"""Dropless routing in bounded memory: the rows travel in several passes, and only one pass is kept for backward.

The rows bound for a rank are dealt to the passes in turn, like cards, so each pass has its share of every sender's.
The pass that is kept runs last, as any layer's single pass does, so that backward frees it first. This file runs
the earlier ones, each while the next one travels, and runs them again in backward.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.kernels.permutation import Permutation
from moekit.token_dispatcher.base import Dispatcher, Parcel
from moekit.token_dispatcher.census import Census
from moekit.token_dispatcher.collectives import Arrival, Exchange


def plan_passes(census: Census, group: dist.ProcessGroup | None, rank: int, most_rows: int | None) -> list[Exchange]:
    """This rank's traffic in each pass. Every rank finds the same number of passes."""
    count = max(-(-int(census.rows.sum(0).max()) // most_rows), 1) if most_rows else 1
    if count == 1:
        return [Exchange(group, tuple(census.rows[rank].tolist()), tuple(census.rows[:, rank].tolist()))]
    # A popular rank's rows also have more routes each, and Z has a row for each route.
    routes = census.routes.sum(0)
    count = max(count, int(np.ceil(routes.max() / max(routes.mean(), most_rows or 1))))
    ends, turns = census.rows.cumsum(0), np.arange(count)[:, None]

    def dealt(ends: np.ndarray, sizes: np.ndarray) -> list[list[int]]:
        return ((ends - turns + count - 1) // count - (ends - sizes - turns + count - 1) // count).tolist()

    pairs = zip(dealt(ends[rank], census.rows[rank]), dealt(ends[:, rank], census.rows[:, rank]), strict=True)
    return [Exchange(group, tuple(sent), tuple(received)) for sent, received in pairs]


def order_by_pass(permutation: Permutation, census: Census, rank: int, count: int) -> Permutation:
    """From rows by destination to rows by pass and then by destination. The groups' ends no longer hold."""
    row_to_slot, slot_to_row, ends = permutation
    rows = torch.arange(len(row_to_slot), dtype=torch.int32, device=ends.device)
    shift = census.rows_on_device[: rank + 1].sum(0) - ends  # from a row here to its place among all for that rank
    order = ((rows + shift[torch.searchsorted(ends, rows, right=True)]) % count).argsort(stable=True)
    moved = F.pad(torch.empty_like(rows).scatter_(0, order, rows), (0, 1), value=-1)
    return Permutation(row_to_slot[order], moved[slot_to_row], ends)


def run_earlier_passes(dispatcher: Dispatcher, parcel: Parcel, experts: Callable, owner: nn.Module) -> Tensor | None:
    """The results that come back in all passes but the last, or None if there is only one.

    `owner` has the parameters that `experts` uses.
    """
    handle = parcel.handle
    if not getattr(handle, "earlier_passes", ()):
        return None

    def compute(rows: Tensor, routes: Tensor) -> Tensor:
        return experts(*dispatcher.open(Parcel(rows, routes, handle))[:4])

    anchor = parcel.rows.new_empty(0).requires_grad_(handle.has_backward)  # every rank has to join in backward
    parameters = [each for each in owner.parameters() if each.requires_grad]
    return _Passes.apply(handle.earlier_passes, compute, anchor, parcel.rows, parcel.routes, *parameters)


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Sequence[Exchange], compute: Callable, _: Tensor, *tensors: Tensor) -> Tensor:
        rows, routes, *ctx.parameters = tensors
        ctx.save_for_backward(rows, routes)
        device = rows.device.type
        ctx.passes, ctx.compute = passes, compute
        ctx.autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        return _round_trips(passes, lambda *received: [compute(*received)], rows, routes)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, routes), needs = ctx.saved_tensors, ctx.needs_input_grad[3:5]
        totals: list[Tensor | None] = [None] * len(ctx.parameters)

        def recompute(*received: Tensor) -> Sequence[Tensor]:
            leaves = [each.requires_grad_() for each, need in zip(received, needs, strict=False) if need]
            if not (leaves or ctx.parameters):
                return []
            with torch.enable_grad(), ctx.autocast:
                edge = torch.autograd.graph.get_gradient_edge(ctx.compute(*received[:2]))  # the output can go
            grads = torch.autograd.grad([edge], [*leaves, *ctx.parameters], received[2], allow_unused=True)
            if any(each is None for each in grads):  # even an idle expert has a gradient
                raise RuntimeError(
                    "max_rows_per_pass cannot recompute experts whose parameters are swapped around their call, as "
                    "functional_call and fully_shard(layer.experts) do. Shard the whole layer, or unset it."
                )
            for index, part in enumerate(grads[len(leaves) :]):
                total = totals[index]
                totals[index] = part if total is None else total.add_(part)
            return grads[: len(leaves)]

        results = iter(_round_trips(ctx.passes, recompute, rows, routes, grad))
        inputs = (F.pad(next(results), (0, 0, 0, len(rows) - len(grad))) if need else None for need in needs)
        return None, None, None, *inputs, *totals


def _round_trips(passes: Sequence[Exchange], work: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """Send each pass's rows of `tensors`, apply `work` to what arrives, and return its results to the senders."""
    departures = _departures(passes, tensors)
    coming, results = next(departures), []
    for exchange in passes:
        received, coming = [arrival() for arrival in coming], next(departures, [])
        # The way back does not overlap the next pass, which would then run beside one more pass's rows.
        going = [exchange.reversed().start(output) for output in work(*received)]
        del received
        results.append([arrival() for arrival in going])
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _departures(passes: Sequence[Exchange], tensors: Sequence[Tensor]) -> Iterator[list[Arrival]]:
    start = 0
    for exchange in passes:
        end = start + sum(exchange.sent)
        yield [exchange.start(tensor[start:end]) for tensor in tensors]
        start = end
