"""Choosing each token's experts from its scores. Equal scores go to the lower id."""

import torch
from torch import Tensor

from moekit.config import GroupLimit


def top_k(scores: Tensor, k: int) -> Tensor:
    """[T, E] -> ids [T, k], best first. A stable sort, because `torch.topk` breaks ties as it likes."""
    return scores.detach().sort(dim=1, descending=True, stable=True).indices[:, :k].contiguous()


def group_limited_top_k(scores: Tensor, k: int, limit: GroupLimit, group_score: str | None) -> Tensor:
    """`top_k` among the experts of each token's best groups.

    A group scores the sum of its best few experts: one for "max" (DeepSeek-V2), two for "top2_sum"
    (DeepSeek-V3), and `k // limit.keep` for "topk_sum" (Megatron).
    """
    size = scores.shape[1] // limit.num_groups
    few = {"max": 1, "top2_sum": 2, "topk_sum": max(k // limit.keep, 1)}[group_score or limit.default_score]
    by_group = scores.detach().unflatten(1, (limit.num_groups, size))
    group_scores = by_group.topk(min(few, size), dim=2).values.sum(2)
    groups = top_k(group_scores, limit.keep).sort(dim=1).values

    # The other experts are left out instead of masked, so that no score, not even -inf, can escape.
    candidates = (groups[:, :, None] * size + torch.arange(size, device=scores.device)).flatten(1)
    return candidates.gather(1, top_k(scores.detach().gather(1, candidates), k))
