"""The experts' op with a backward pass in two parts: first what earlier layers wait for, and later the weights'.

Megatron's overlap schedule runs the second part during an all-to-all.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moekit.kernels import op
from moekit.kernels.activations import function_of
from moekit.kernels.main_grad import main_grads, mark_added
from moekit.kernels.operands import Needs

Backlog = deque[Callable[[], None]]  # a second part for each backward pass so far, oldest first


def run(
    backlog: Backlog, x: Tensor, ids: Tensor, weights: Tensor, lists: list[list[Tensor]], settings: tuple
) -> Tensor:
    """As `op.forward_op`, whose arguments after the experts' four `lists` are `settings`."""
    # The matrices stay out of the graph, where hooks would take their gradients for complete. So something else
    # has to make backward come this way.
    anchor = torch.empty(0, requires_grad=any(each.requires_grad for each in lists[0] + lists[1]))
    return _Delayed.apply(backlog, lists, settings, ids, anchor, x, weights, *lists[2], *lists[3])


class _Delayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backlog: Backlog, lists: list, settings: tuple, ids: Tensor, *tensors: Tensor) -> Tensor:
        _, x, weights, *_ = tensors
        y, *kept = op.forward(x, ids, weights, *lists, *settings)
        ctx.save_for_backward(x, weights, *kept)
        ctx.backlog, ctx.lists, ctx.settings, ctx.function = backlog, lists, settings, function_of(settings[0])
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kept, lists, (*options, _, _, into_main_grad) = list(ctx.saved_tensors), ctx.lists, ctx.settings
        flags = [[tensor.requires_grad for tensor in tensors] for tensors in lists]
        into = [main_grads(tensors) if into_main_grad else None for tensors in lists[:2]]
        wanted1, wanted2 = (each * (len(kept[-1]) // len(each)) for each in flags[:2])
        later: dict[str, Callable[[], Tensor | None]] = {}
        needs_x, needs_weights = ctx.needs_input_grad[5:7]
        needs = Needs(needs_x, needs_weights, wanted1, wanted2, any(flags[2]), any(flags[3]), into[0], into[1], later)
        dx, dweights, *stacks = op.gradients_of(dy, kept, lists, needs, *options)

        def finish() -> None:
            for name, stack, tensors, wanted, buffers in zip(
                ("weight1", "weight2"), stacks, lists, flags, into, strict=False
            ):
                with torch.no_grad():
                    stack = later.pop(name)() if name in later else stack
                parts = mark_added(tensors) if buffers else op.split_like(stack, tensors, wanted)
                if pairs := [(tensor, part) for tensor, part in zip(tensors, parts, strict=True) if part is not None]:
                    torch.autograd.backward(*zip(*pairs, strict=True))  # which runs the parameters' hooks

        ctx.backlog.append(finish)
        biases = [part for index in (2, 3) for part in op.split_like(stacks[index], lists[index], flags[index])]
        return *[None] * 5, dx if needs_x else None, dweights if needs_weights else None, *biases
