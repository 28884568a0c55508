"""A linear layer with 16-bit operands and an fp32 result, on a GPU's tensor cores: the gate of an fp32 router.

The product of two 16-bit numbers is exact in fp32, and that is also what the tensor cores add in. So forward loses
nothing beside an fp32 GEMM of copies. Backward writes the fp32 gradient as the sum of two bf16 numbers, which keeps
16 of its bits where TF32 would keep 11.
"""

import torch
from torch import Tensor


def suits(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether `x · weightᵀ` in `dtype` can be computed here."""
    is_mixed = dtype == torch.float32 and x.dtype == weight.dtype and x.dtype in (torch.bfloat16, torch.float16)
    return is_mixed and has_mixed_gemm(x)


def suits_backward(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """fp16 lacks the range for a gradient, and torch has no derivative of this GEMM."""
    return x.dtype == torch.bfloat16 and not torch.is_grad_enabled() and suits(x, weight, dtype)


def has_mixed_gemm(x: Tensor) -> bool:
    return x.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(x.device)[0] >= 8


def linear(x: Tensor, weight: Tensor) -> Tensor:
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
