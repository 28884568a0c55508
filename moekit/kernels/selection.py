"""Choosing each token's experts from its scores. Equal scores go to the lower id."""

import torch
from torch import Tensor

_LEAST_FOR_TOPK = 2**12  # scores


def top_k(scores: Tensor, k: int) -> Tensor:
    """[T, E] -> ids [T, k], best first."""
    if not scores.is_cpu or scores.numel() < _LEAST_FOR_TOPK or k == scores.shape[1]:
        return _by_stable_sort(scores, k)
    # `topk` is several times faster, but breaks ties as it likes. Finding those rows would make a GPU wait.
    best, ids = scores.topk(k + 1)
    tied = (best[:, :-1] > best[:, 1:]).all(1).logical_not_().nonzero()[:, 0]  # or with a NaN
    return ids[:, :k].index_copy(0, tied, _by_stable_sort(scores[tied], k)).contiguous()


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
