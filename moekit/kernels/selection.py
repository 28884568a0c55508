"""Choosing each token's experts from its scores. Equal scores go to the lower id."""

import numpy as np
import torch
from torch import Tensor

from moekit.kernels import eager

_MOST_SORTED = 2**9  # scores. Up to here a sort is as quick as anything


def top_k(scores: Tensor, k: int) -> Tensor:
    """[T, E] in at least fp32 -> ids [T, k], best first."""
    if scores.is_cpu and eager.is_plain(scores) and scores.numel() > _MOST_SORTED:
        return _one_by_one(scores, k)
    return _by_stable_sort(scores, k)


def _one_by_one(scores: Tensor, k: int) -> Tensor:
    """Faster than torch's `topk`, which would also break ties as it likes."""
    left = scores.numpy(force=True).copy()
    tokens = np.arange(len(left))
    ids = np.empty((len(left), k), dtype=np.int64)
    for slot in range(k):
        ids[:, slot] = best = left.argmax(1)  # the first of equal scores, and a NaN before all
        score = left[tokens, best]
        left[tokens, best] = -np.inf
    if (score == -np.inf).any():  # then an expert that was taken looked like those that were left
        return _by_stable_sort(scores, k)
    return torch.from_numpy(ids)


def _by_stable_sort(scores: Tensor, k: int) -> Tensor:
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :k].contiguous()


def group_limited_top_k(
    scores: Tensor, k: int, num_groups: int, kept_groups: int, experts_per_group_score: int
) -> Tensor:
    """`top_k` among the experts of each token's best groups. A group scores the sum of its best experts."""
    size = scores.shape[1] // num_groups
    group_scores = scores.unflatten(1, (num_groups, size)).topk(experts_per_group_score, dim=2).values.sum(2)
    groups = top_k(group_scores, kept_groups).sort(dim=1).values

    # The other experts are left out instead of masked, so that no score, not even -inf, can escape.
    candidates = (groups[:, :, None] * size + torch.arange(size, device=scores.device)).flatten(1)
    return candidates.gather(1, top_k(scores.gather(1, candidates), k))
