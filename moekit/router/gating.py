"""The gating GEMM: tokens to logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Gating(torch.autograd.Function):
    """`x·Wᵀ + b` in `dtype`, whatever autocast says, with padding tokens read as zeros.

    Plain autograd would keep the cast or masked copy of x. This keeps x itself, as the experts do.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(x, weight, padding)
        with torch.autocast(x.device.type, enabled=False):
            bias = None if bias is None else bias.to(dtype)
            return F.linear(zero_padding(x, padding).to(dtype), weight.to(dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, padding = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        with torch.autocast(x.device.type, enabled=False):
            dx = (grad @ weight.to(grad.dtype)).to(x.dtype) if needs_x else None
            dweight = grad.T @ zero_padding(x, padding).to(grad.dtype) if needs_weight else None
        return dx, dweight, grad.sum(0) if needs_bias else None, None, None


def zero_padding(per_token: Tensor, padding: Tensor | None) -> Tensor:
    """Zero the padding rows of a [T, n] tensor by selection: they may hold NaN, and 0 × NaN is NaN."""
    return per_token if padding is None else per_token.masked_fill(padding[:, None], 0)
