"""The router's linear layer, which gives each token a logit for each expert.

An fp32 router in a 16-bit model is a mixed GEMM on a GPU's tensor cores. The product of two 16-bit numbers is exact in
fp32, and that is also what the tensor cores add in. So forward loses nothing beside an fp32 GEMM of copies. Backward
writes the fp32 gradient as the sum of two bf16 numbers, which keeps 16 of its bits where TF32 would keep 11.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels import eager
from moekit.kernels.experts.cpu_platform import matmul
from moekit.kernels.route.routing import fill_padding


def gating_linear(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x` [T, H] · `weight`ᵀ + `bias` in `dtype`, whatever autocast says, with `padding` [T] read as zeros."""
    if eager.is_transformed() or torch.compiler.is_exporting():  # an export drops a Function's backward
        with eager.without_autocast(x):
            return _cast_linear(fill_padding(x, padding), weight, bias, dtype)
    function = _GatingLinear.apply if torch.is_grad_enabled() or not eager.is_plain(x) else _linear
    return function(x, weight, bias, padding, dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, dtype: torch.dtype) -> Tensor:
    if padding is not None:
        x = fill_padding(x, padding)
    with eager.without_autocast(x):
        if x.dtype == weight.dtype == dtype and bias is None:
            return F.linear(x, weight)
        if not _is_mixed(x, weight, dtype):
            return _cast_linear(x, weight, bias, dtype)
        logits = mixed_linear(x, weight)
        return logits if bias is None else logits + bias


def _cast_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


class _GatingLinear(torch.autograd.Function):
    """Keeps x and the weight themselves for backward, where plain autograd would keep a copy or a view of each."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(x, weight, padding)
        return _linear(x, weight, bias, padding, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, padding = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        if padding is not None and needs_weight:
            x = fill_padding(x, padding)
        with eager.without_autocast(x):
            if torch.is_grad_enabled():  # create_graph=True, and the quicker GEMMs have no derivative
                dx = grad.mm(weight.to(grad.dtype)).to(x.dtype) if needs_x else None
                dweight = grad.T.mm(x.to(grad.dtype)) if needs_weight else None
            elif x.dtype == torch.bfloat16 and _is_mixed(x, weight, grad.dtype):  # fp16 lacks a gradient's range
                parts = split(grad)
                dx = input_gradient(parts, weight) if needs_x else None
                dweight = weight_gradient(parts, x) if needs_weight else None
            else:
                dx = matmul(grad, weight).to(x.dtype) if needs_x else None
                dweight = matmul(grad.T, x) if needs_weight else None
        return dx, dweight, grad.sum(0) if needs_bias else None, None, None


def _is_mixed(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    is_narrow = x.dtype == weight.dtype and x.dtype in (torch.bfloat16, torch.float16)
    return dtype == torch.float32 and is_narrow and has_mixed_gemm(x)


def has_mixed_gemm(x: Tensor) -> bool:
    return x.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(x.device)[0] >= 8


def mixed_linear(x: Tensor, weight: Tensor) -> Tensor:
    """[T, H] and [E, H] -> [T, E] in fp32."""
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def split(grad: Tensor) -> Tensor:
    """[T, E] in fp32 -> [T, 2E] in bf16: the nearest values, and then what they miss."""
    if torch.compiler.is_compiling():  # Inductor skips a rounding to bf16 and back, but not one in integers
        nearest = ((grad.view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)
        return torch.cat([nearest, grad - nearest], 1).bfloat16()
    count, experts = grad.shape
    parts = grad.new_empty(count, 2 * experts, dtype=torch.bfloat16)
    parts[:, :experts].copy_(grad)
    torch.sub(grad, parts[:, :experts], out=parts[:, experts:])
    return parts


def input_gradient(parts: Tensor, weight: Tensor) -> Tensor:
    """[T, 2E] and [E, H] -> [T, H] in bf16, rounded once."""
    return parts @ torch.cat([weight, weight])


def weight_gradient(parts: Tensor, x: Tensor) -> Tensor:
    """[T, 2E] and [T, H] -> [E, H] in bf16, rounded once."""
    nearest, rest = torch.mm(parts.T, x, out_dtype=torch.float32).chunk(2)
    if torch.compiler.is_compiling():  # it makes one launch of these two steps by itself
        return (nearest + rest).to(x.dtype)
    return torch.add(nearest, rest, out=x.new_empty(rest.shape))
