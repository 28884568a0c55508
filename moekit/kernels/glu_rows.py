"""Where a gated expert keeps its gate and up units, among the 2F outputs of its first GEMM.

Plainly, all F gate units come first. With an `interleave` of b, runs of b gate and b up units alternate:
for F = 4 and b = 2 the order is g0 g1 u0 u1 g2 g3 u2 u3.
"""

import torch
from torch import Tensor


def split_units(z: Tensor, interleave: int | None) -> tuple[Tensor, Tensor]:
    """[..., 2F] -> the gate and the up units, both [..., F]. They may be views."""
    if interleave is None:
        gate, up = z.chunk(2, dim=-1)
        return gate, up
    gate, up = z.unflatten(-1, (-1, 2, interleave)).unbind(-2)
    return gate.flatten(-2), up.flatten(-2)


def interleaved(plain: Tensor, interleave: int | None, dim: int = -1) -> Tensor:
    """A tensor whose `dim` has the plain order, in the order that `interleave` gives."""
    if interleave is None:
        return plain
    dim %= plain.ndim
    runs = [half.unflatten(dim, (-1, interleave)) for half in plain.chunk(2, dim)]
    return torch.stack(runs, dim + 1).flatten(dim, dim + 2)
