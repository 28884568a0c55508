"""The gate: from tokens to logits."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.kernels import eager, mixed_gemm
from moekit.kernels.cpu.gemm import matmul
from moekit.kernels.routing import fill_padding
from moekit.router.batch import Noise
from moekit.router.options import RouterOptions


@dataclass(frozen=True)
class Gate:
    """What the options do to the gating GEMM's input and output."""

    jitters_in_eval: bool = False

    def jitter(self, tokens: Tensor, options: RouterOptions, training: bool) -> Tensor:
        if options.jitter is None or not (training or self.jitters_in_eval):
            return tokens
        low = tokens.new_full((), 1 - options.jitter)
        high = tokens.new_full((), 1 + options.jitter)
        return tokens * (low + torch.rand_like(tokens) * (high - low))

    def is_forced(self, router: nn.Module, options: RouterOptions) -> bool:
        """Whether a benchmark's logits decide, even in a hash layer."""
        return options.forces_balance

    def override_logits(self, router: nn.Module, logits: Tensor, options: RouterOptions) -> Tensor:
        """`logits`, unless a benchmark forces balance. Then random ones, which pass the gradient to the real ones."""
        return torch.randn_like(logits) + (logits - logits.detach()) if options.forces_balance else logits


class NoNoise:
    def __call__(
        self, router: nn.Module, logits: Tensor, tokens: Tensor, padding: Tensor | None
    ) -> tuple[Tensor, Noise | None]:
        """The `logits` [T, E] of `tokens` [T, H] with noise, and what the gate's losses need to know of it."""
        return logits, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x` [T, H] · `weight`ᵀ + `bias` in `dtype`, whatever autocast says, with `padding` [T] read as zeros."""
    if eager.is_transformed() or torch.compiler.is_exporting():  # an export drops a Function's backward
        with eager.without_autocast(x):
            return _plain_linear(x, weight, bias, padding, dtype)
    function = _linear if eager.is_plain_inference(x) else _Linear.apply
    return function(x, weight, bias, padding, dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, dtype: torch.dtype) -> Tensor:
    with eager.without_autocast(x):
        if mixed_gemm.suits(x, weight, dtype):
            logits = mixed_gemm.linear(fill_padding(x, padding), weight)
            return logits if bias is None else logits + bias
        return _plain_linear(x, weight, bias, padding, dtype)


def _plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, dtype: torch.dtype) -> Tensor:
    return F.linear(fill_padding(x, padding).to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


class _Linear(torch.autograd.Function):
    """Plain autograd would keep the cast or masked copy of x. This keeps x itself, as the experts do."""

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
        with eager.without_autocast(x):
            if torch.is_grad_enabled():  # create_graph=True, and the quicker GEMMs have no derivative
                dx = grad.mm(weight.to(grad.dtype)).to(x.dtype) if needs_x else None
                dweight = grad.T.mm(fill_padding(x, padding).to(grad.dtype)) if needs_weight else None
            elif mixed_gemm.suits_backward(x, weight, grad.dtype):
                parts = mixed_gemm.split(grad)
                dx = mixed_gemm.input_gradient(parts, weight) if needs_x else None
                dweight = mixed_gemm.weight_gradient(parts, fill_padding(x, padding)) if needs_weight else None
            else:
                dx = matmul(grad, weight).to(x.dtype) if needs_x else None
                dweight = matmul(grad.T, fill_padding(x, padding)) if needs_weight else None
        return dx, dweight, grad.sum(0) if needs_bias else None, None, None
