"""The gating GEMM: tokens to logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.routing import fill_padding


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
            return F.linear(fill_padding(x, padding).to(dtype), weight.to(dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, padding = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        with torch.autocast(x.device.type, enabled=False):
            dx = (grad @ weight.to(grad.dtype)).to(x.dtype) if needs_x else None
            dweight = grad.T @ fill_padding(x, padding).to(grad.dtype) if needs_weight else None
        return dx, dweight, grad.sum(0) if needs_bias else None, None, None
