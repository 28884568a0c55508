"""Choosing each token's experts from its scores. Equal scores go to the lower id."""

import torch
from torch import Tensor


def top_k(scores: Tensor, k: int) -> Tensor:
    """[T, E] -> ids [T, k], best first. A stable sort, because `torch.topk` breaks ties as it likes."""
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :k].contiguous()


def group_limited_top_k(scores: Tensor, k: int, num_groups: int, keep: int, few: int) -> Tensor:
    """`top_k` among the experts of each token's `keep` best groups. A group scores the sum of its `few` best."""
    size = scores.shape[1] // num_groups
    group_scores = scores.unflatten(1, (num_groups, size)).topk(few, dim=2).values.sum(2)
    groups = top_k(group_scores, keep).sort(dim=1).values

    # The other experts are left out instead of masked, so that no score, not even -inf, can escape.
    candidates = (groups[:, :, None] * size + torch.arange(size, device=scores.device)).flatten(1)
    return candidates.gather(1, top_k(scores.gather(1, candidates), k))
