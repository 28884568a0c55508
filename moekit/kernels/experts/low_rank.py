"""LoRA inside the fused op. Each of an expert's two linears computes `X·Wᵀ + (X·Aᵀ)·Bᵀ`.

The low-rank term is never added to W, where 16 bits would round a small one away, and where it would cost a dense
weight gradient. Backward recomputes `X·Aᵀ`, so the adapters keep nothing for it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Gemms(NamedTuple):
    """A back end's two products over rows that are sorted by expert."""

    times: Callable[[Tensor, Tensor], Tensor]  # rows [R, K] and matrices [E, K, N] -> [R, N]
    gradient: Callable[[Tensor, Tensor, Tensor], None]  # writes `leftᵀ·right` of each expert: (out, left, right)


class Adapter(NamedTuple):
    a: Tensor  # [E, r, inputs]
    b: Tensor  # [E, outputs, r], with LoRA's scale in it

    def term(self, gemms: Gemms, rows: Tensor) -> Tensor:
        """[R, inputs] -> [R, outputs]."""
        return gemms.times(gemms.times(rows, self.a.mT), self.b.mT)

    def pull_back(self, gemms: Gemms, grad: Tensor) -> tuple[Tensor, Tensor]:
        """From the term's gradient [R, outputs], that of `X·Aᵀ` [R, r] and that of X [R, inputs]."""
        narrow = gemms.times(grad, self.b)
        return narrow, gemms.times(narrow, self.a)

    def write_gradients(self, gemms: Gemms, out: "Adapter", rows: Tensor, grad: Tensor, narrow: Tensor) -> None:
        """`rows` are those of `term`, and `grad` and `narrow` those of `pull_back`."""
        gemms.gradient(out.a, narrow, rows)
        gemms.gradient(out.b, grad, gemms.times(rows, self.a.mT))


class Adapters(NamedTuple):
    """All in the dtype of the op's input."""

    first: Adapter
    second: Adapter

    @classmethod
    def of(cls, a1: Tensor, b1: Tensor, a2: Tensor, b2: Tensor) -> "Adapters":
        return cls(Adapter(a1, b1), Adapter(a2, b2))

    def tensors(self) -> tuple[Tensor, ...]:
        return *self.first, *self.second

    def zeros(self) -> "Adapters":
        """Room for the gradients."""
        return Adapters.of(*(torch.zeros_like(each, memory_format=torch.contiguous_format) for each in self.tensors()))
