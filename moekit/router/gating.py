"""The gating GEMM: tokens to logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels import eager
from moekit.kernels.cpu.gemm import matmul
from moekit.kernels.routing import fill_padding


def gate(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x·Wᵀ + b` in `dtype`, whatever autocast says, with padding tokens read as zeros."""
    return eager.call(_Gating.apply, _logits, x, weight, bias, padding, dtype)


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, dtype: torch.dtype) -> Tensor:
    with eager.without_autocast(x):
        return F.linear(fill_padding(x, padding).to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


class _Gating(torch.autograd.Function):
    """Plain autograd would keep the cast or masked copy of x. This keeps x itself, as the experts do."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(x, weight, padding)
        return _logits(x, weight, bias, padding, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, padding = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        with eager.without_autocast(x):
            dx = matmul(grad, weight).to(x.dtype) if needs_x else None
            dweight = matmul(grad.T, fill_padding(x, padding)) if needs_weight else None
        return dx, dweight, grad.sum(0) if needs_bias else None, None, None
