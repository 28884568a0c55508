"""Collectives that run while the caller works, and that autograd can go back through in the same way."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Arrival = Callable[[], Tensor]  # waits for a collective, and returns its output


class Exchange(NamedTuple):
    """An all-to-all: how many rows this rank sends to, and receives from, each rank of the group."""

    group: dist.ProcessGroup | None  # None for a rank that is alone
    sent: tuple[int, ...]
    received: tuple[int, ...]

    def reversed(self) -> "Exchange":
        return Exchange(self.group, self.received, self.sent)

    def start(self, rows: Tensor) -> Arrival:
        if self.group is None:
            return rows.detach
        output, rows = rows.new_empty(sum(self.received), *rows.shape[1:]), rows.contiguous()
        work = dist.all_to_all_single(output, rows, list(self.received), list(self.sent), self.group, async_op=True)
        return _arrival(work, output, rows)


class Gather(NamedTuple):
    """An all-gather of as many rows from each rank, or its opposite, a reduce-scatter."""

    group: dist.ProcessGroup
    scatters: bool = False

    def reversed(self) -> "Gather":
        return Gather(self.group, not self.scatters)

    def start(self, rows: Tensor) -> Arrival:
        size, rows = self.group.size(), rows.contiguous()
        output = rows.new_empty(len(rows) // size if self.scatters else len(rows) * size, *rows.shape[1:])
        collective = dist.reduce_scatter_tensor if self.scatters else dist.all_gather_into_tensor
        return _arrival(collective(output, rows, group=self.group, async_op=True), output, rows)


Traffic = Exchange | Gather


def _arrival(work: Any, output: Tensor, source: Tensor) -> Arrival:
    """NCCL runs on a stream of its own. `wait` puts the current stream behind it, and until then both buffers live."""
    held: list[Any] = [work, source, output]

    def wait() -> Tensor:
        held.pop(0).wait()
        del held[0]
        return held.pop()

    return wait


def transfer(traffic: Traffic, *tensors: Tensor, overlap_backward: bool = True) -> Callable[[], tuple[Tensor, ...]]:
    """Start moving the tensors' rows, and return the function that waits for them.

    In backward the two swap roles, so whatever ran between them overlaps the transfer again. The tensors share
    their autograd nodes, so every rank runs the backward collectives in one order.
    """
    flight = _Flight(traffic, [tensor.requires_grad for tensor in tensors], overlap_backward)
    ticket = _Start.apply(flight, *tensors)
    return lambda: _Wait.apply(flight, ticket)


class _Flight:
    """Buffers pass from node to node here, and not through autograd, which might read them before they are filled."""

    def __init__(self, traffic: Traffic, need_grad: list[bool], overlap_backward: bool) -> None:
        self.traffic, self.need_grad, self.overlap_backward = traffic, need_grad, overlap_backward
        self.arrivals: list[Arrival | None] = []

    def land(self) -> tuple[Any, ...]:
        arrivals, self.arrivals = self.arrivals, []
        return tuple(arrival and arrival() for arrival in arrivals)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: _Flight, *tensors: Tensor) -> Tensor:
        ctx.flight, flight.arrivals = flight, [flight.traffic.start(tensor) for tensor in tensors]
        return tensors[0].new_empty(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.flight.land()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: _Flight, ticket: Tensor) -> tuple[Tensor, ...]:
        ctx.flight, outputs = flight, flight.land()
        ctx.mark_non_differentiable(*(each for each, need in zip(outputs, flight.need_grad, strict=True) if not need))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        flight, back = ctx.flight, ctx.flight.traffic.reversed()
        flight.arrivals = [
            back.start(grad) if need else None for grad, need in zip(grads, flight.need_grad, strict=True)
        ]
        if not flight.overlap_backward:
            flight.arrivals = [None if each is None else each.detach for each in flight.land()]
        return None, grads[0].new_empty(0)


def join_backward(tensor: Tensor, some_rank_needs_it: bool) -> Tensor:
    """Make `tensor` need a gradient if its counterpart on some rank does. Else that rank would wait forever."""
    return tensor.detach().requires_grad_() if some_rank_needs_it and not tensor.requires_grad else tensor
