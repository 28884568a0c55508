"""Sinkhorn routing: choose experts from scores that are rescaled until every expert has the same total."""

import torch
from torch import Tensor

from moekit.kernels import eager
from moekit.kernels.selection import top_k

# These two are Megatron's, since the choice depends on where the iteration stops.
_TOLERANCE = 1e-4
_EPSILON = 1e-8
_MOST_ROUNDS = 10_000


@torch.no_grad()
def sinkhorn_ids(logits: Tensor, padding: Tensor | None, k: int) -> Tensor:
    """[T, E] -> ids [T, k]. Padding and tokens that are not finite sway nothing. Each round waits for the device."""
    eager.refuse_export("Sinkhorn in training mode")
    cost = logits.float().exp()
    counted = cost.isfinite().all(1) if padding is None else cost.isfinite().all(1) & ~padding
    known = cost[counted]
    by_expert = cost.new_ones(cost.shape[1])
    for _ in range(_MOST_ROUNDS if len(known) else 0):
        by_token = 1 / len(known) / ((by_expert * known).sum(1) + _EPSILON)
        previous = by_expert
        by_expert = 1 / len(by_expert) / ((by_token[:, None] * known).sum(0) + _EPSILON)
        if not (previous - by_expert).abs().mean() > _TOLERANCE:
            break
    return top_k(by_expert * cost, k)
