"""Collectives that run while the caller works, and that autograd can go back through in the same way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from moekit.distributed.traffic import ByteCounter

Wait = Callable[[], Tensor]  # waits for a collective, and returns its output


class Collective(Protocol):
    """A way in which rows move. Its reverse carries their gradients."""

    def start(self, rows: Tensor) -> Wait: ...

    def reversed(self) -> "Collective": ...


class AllToAll(NamedTuple):
    """How many rows this rank sends to, and receives from, each rank of the group."""

    group: dist.ProcessGroup | None  # None for a rank that is alone
    send_counts: list[int]
    receive_counts: list[int]
    sent: ByteCounter

    def reversed(self) -> "AllToAll":
        return AllToAll(self.group, self.receive_counts, self.send_counts, self.sent)

    def start(self, rows: Tensor) -> Wait:
        if self.group is None:
            return rows.detach
        if torch.compiler.is_compiling():  # the collective breaks the graph, and counting would break it again
            return torch.compiler.disable(self.start)(rows)
        rows = rows.contiguous()
        self.sent.add_rows(len(rows) - self.send_counts[self.group.rank()], rows)
        output = rows.new_empty(sum(self.receive_counts), *rows.shape[1:])
        work = dist.all_to_all_single(output, rows, self.receive_counts, self.send_counts, self.group, async_op=True)
        return _wait_for(work, output, rows)


class AllGather(NamedTuple):
    """An all-gather of as many rows from each rank, or its opposite, a reduce-scatter."""

    group: dist.ProcessGroup
    sent: ByteCounter
    scatters: bool = False

    def reversed(self) -> "AllGather":
        return AllGather(self.group, self.sent, not self.scatters)

    def start(self, rows: Tensor) -> Wait:
        if torch.compiler.is_compiling():  # as in `AllToAll`
            return torch.compiler.disable(self.start)(rows)
        rows = rows.contiguous()
        size = self.group.size()
        self.sent.add_rows((size - 1) * (len(rows) // size if self.scatters else len(rows)), rows)
        if not self.scatters:
            output = rows.new_empty(len(rows) * size, *rows.shape[1:])
            return _wait_for(dist.all_gather_into_tensor(output, rows, group=self.group, async_op=True), output, rows)
        # A ring would round after each rank's part, in an order that differs from rank to rank. The bytes are the same.
        parts = torch.empty_like(rows)
        wait = _wait_for(dist.all_to_all_single(parts, rows, group=self.group, async_op=True), parts, rows)
        return lambda: wait().unflatten(0, (size, len(rows) // size)).sum(0)  # which torch adds up in at least fp32


def _wait_for(work: Any, output: Tensor, source: Tensor) -> Wait:
    """NCCL runs on a stream of its own. `wait` puts the current stream behind it, and until then both buffers live."""
    held: list[Any] = [work, source, output]

    def wait() -> Tensor:
        held.pop(0).wait()
        del held[0]
        return held.pop()

    return wait


def transfer(collective: Collective, rows: Tensor) -> Tensor:
    """Move `rows`, and wait for them. The gradient goes the opposite way."""
    return _Transfer.apply(collective, rows)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, collective: Collective, rows: Tensor) -> Tensor:
        ctx.collective = collective
        return collective.start(rows)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _send_back(ctx.collective, grad)()


def _send_back(collective: Collective, grad: Tensor) -> Wait:
    """With `create_graph`, the way back has a gradient of its own, in which every rank takes part."""
    if not torch.is_grad_enabled():
        return collective.reversed().start(grad)
    moved = transfer(collective.reversed(), join_backward(grad, True))
    return lambda: moved


def start_transfer(collectives: list[Collective], *tensors: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    """Start moving each tensor's rows by its collective, and return the function that waits for them all.

    In backward the start and the wait swap roles, so whatever ran between them overlaps the transfer again. The
    tensors share their autograd nodes, so every rank runs the backward collectives in one order.
    """
    in_flight = _InFlight(collectives, [tensor.requires_grad for tensor in tensors], [])
    link = _Start.apply(in_flight, *tensors)
    return lambda: _Finish.apply(in_flight, link)  # a `partial` would make the compiler recompile at each call


@dataclass
class _InFlight:
    """Buffers pass from node to node here, and not through autograd, which might read them before they are filled."""

    collectives: list[Collective]
    need_grad: list[bool]
    waits: list[Wait | None]

    def wait(self) -> list[Any]:
        waits = self.waits
        self.waits = []
        return [wait and wait() for wait in waits]


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in_flight: _InFlight, *tensors: Tensor) -> Tensor:
        ctx.in_flight = in_flight
        in_flight.waits = [each.start(tensor) for each, tensor in zip(in_flight.collectives, tensors, strict=True)]
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.in_flight.wait()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in_flight: _InFlight, link: Tensor) -> tuple[Tensor, ...]:
        ctx.in_flight = in_flight
        outputs = in_flight.wait()
        frozen = [output for output, need in zip(outputs, in_flight.need_grad, strict=True) if not need]
        ctx.mark_non_differentiable(*frozen)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        in_flight = ctx.in_flight
        in_flight.waits = [
            _send_back(collective, grad) if need else None
            for collective, grad, need in zip(in_flight.collectives, grads, in_flight.need_grad, strict=True)
        ]
        return None, grads[0].new_empty(0)


def start_return(outward: Collective, rows: Tensor, option: str) -> Wait:
    """The reverse of a collective that gathers tokens into rows for itself, as `option` asks: [R, H] -> [T, H]."""
    wait = start_transfer([outward.reversed()], rows)
    return lambda: _Returned.apply(*wait(), option)


class _Returned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, option: str) -> Tensor:
        ctx.save_for_backward(y.new_empty(0))  # so that a checkpoint's recompute gets this far on every rank
        ctx.option = option
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError(f"{ctx.option} has no second derivative. Unset it.")
        _ = ctx.saved_tensors  # which starts that recompute, before any gradient travels
        return dy, None


def join_backward(tensor: Tensor, some_rank_needs_it: bool) -> Tensor:
    """Make `tensor` need a gradient if its counterpart on some rank does. Else that rank would wait forever."""
    return tensor.detach().requires_grad_() if some_rank_needs_it and not tensor.requires_grad else tensor


def tied(tensor: Tensor, *others: Tensor) -> Tensor:
    """`tensor`, whose backward also goes to `others`, with no gradient for them."""
    return _Tied.apply(tensor, *others)


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *others: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def summed(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The sum over the group's ranks, with no gradient. With no group, `tensor` itself."""
    if group is not None and group.size() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor, group=group)
    return tensor
