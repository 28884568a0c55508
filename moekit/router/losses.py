"""The router's losses, and how they join a backward pass without being added to the model's loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moekit.router.gating import zero_padding


def balance_loss(probs: Tensor, counts: Tensor, k: int, padding: Tensor | None) -> Tensor:
    """The Switch Transformer's `E · Σ f·P`, which is 1 under an even load.

    f is each expert's share of the routes, from `counts` [E], and P its mean probability, from `probs` [T, E].
    """
    routes = counts.sum().clamp(min=k).to(probs.dtype)
    mean_probs = zero_padding(probs, padding).sum(0) / (routes / k)
    return probs.shape[1] * (counts / routes * mean_probs).sum()


def z_loss(logits: Tensor, num_tokens: Tensor, padding: Tensor | None) -> Tensor:
    """ST-MoE's mean squared log-sum-exp, which keeps the logits small."""
    return zero_padding(logits.logsumexp(1, keepdim=True).square(), padding).sum() / num_tokens.clamp(min=1)


class AttachLoss(torch.autograd.Function):
    """Returns `carrier`. Any backward pass through it also minimises `scale() * loss`."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, scale: Callable[[], float | Tensor]) -> Tensor:
        ctx.scale = scale  # read in backward, since a loss scaler may only know it by then
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad.new_ones(()) * ctx.scale(), None
