"""An all-to-all that autograd can go back through."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Traffic(NamedTuple):
    """How many rows this rank sends to, and receives from, each rank of the group."""

    group: dist.ProcessGroup
    sent: tuple[int, ...]
    received: tuple[int, ...]

    def reversed(self) -> "Traffic":
        return Traffic(self.group, self.received, self.sent)

    def exchange(self, rows: Tensor) -> Tensor:
        output = rows.new_empty(sum(self.received), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), list(self.received), list(self.sent), group=self.group)
        return output


class AllToAll(torch.autograd.Function):
    """Exchanges several tensors' rows. Its gradient is the same exchange in reverse.

    They share one autograd node, so every rank runs the backward collectives in one order.
    """

    @staticmethod
    def forward(ctx: Any, traffic: Traffic, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.traffic = traffic
        outputs = tuple(traffic.exchange(tensor) for tensor in tensors)
        needs = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*(output for output, need in zip(outputs, needs, strict=True) if not need))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        back, needs = ctx.traffic.reversed(), ctx.needs_input_grad[1:]
        return None, *(back.exchange(grad) if need else None for grad, need in zip(grads, needs, strict=True))


def join_backward(tensor: Tensor, some_rank_needs_it: bool) -> Tensor:
    """Make `tensor` need a gradient if its counterpart on some rank does. Else that rank would wait forever."""
    return tensor.detach().requires_grad_() if some_rank_needs_it and not tensor.requires_grad else tensor
