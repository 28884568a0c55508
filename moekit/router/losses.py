"""The router's losses, and how they join a backward pass without being added to the model's loss."""

from typing import Any

import torch
from torch import Tensor


def balance_loss(prob_sums: Tensor, counts: Tensor, num_tokens: Tensor, k: int) -> Tensor:
    """The Switch Transformer's `E · Σ f·P`, which is 1 under an even load.

    f is each expert's share of the routes, from `counts` [E], and P its mean probability, from `prob_sums` [E].
    """
    tokens = num_tokens.clamp(min=1).to(prob_sums.dtype)
    return (prob_sums * (counts * (len(counts) / k / tokens.square()))).sum()


def z_loss(square_sum: Tensor, num_tokens: Tensor) -> Tensor:
    """ST-MoE's mean squared log-sum-exp, which keeps the logits small."""
    return square_sum / num_tokens.clamp(min=1)


class AttachLoss(torch.autograd.Function):
    """Returns `carrier`. Any backward pass through it also minimises `scale * loss`."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale  # not saved: it may still change, since a loss scaler may only know it by backward
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, _read_late(ctx.scale, grad), None


@torch.library.custom_op("moekit::read_late", mutates_args=())
def _read_late(scale: Tensor, grad: Tensor) -> Tensor:
    """`scale` in `grad`'s dtype. An op that takes a gradient is one that no compiler moves into the forward pass."""
    return scale.to(grad.dtype, copy=True)


_read_late.register_fake(lambda scale, grad: grad.new_empty(()))
