"""Top-k routing in plain torch, for the reference and for contenders that bring only experts."""

import torch
from torch import Tensor

from moekit.cli.bench.workloads import Workload


def route(logits: Tensor, workload: Workload) -> tuple[Tensor, Tensor]:
    """[T, E] -> expert ids and weights, both [T, k]."""
    chosen, ids = _allowed(logits, workload).topk(workload.top_k)
    return ids, logits.softmax(1).gather(1, ids) if workload.pre_softmax else chosen.softmax(1)


def margins(logits: Tensor, workload: Workload) -> Tensor:
    """[T]: by how much each token's last chosen expert, or group, beats the first that is left out."""
    margin = _gap(_allowed(logits, workload), workload.top_k)
    return margin.minimum(_gap(_group_scores(logits, workload), workload.kept_groups)) if workload.limited else margin


def _allowed(logits: Tensor, workload: Workload) -> Tensor:
    if not workload.limited:
        return logits
    scores = _group_scores(logits, workload)
    barred = torch.ones_like(scores, dtype=torch.bool).scatter_(1, scores.topk(workload.kept_groups).indices, False)
    return logits.unflatten(1, (workload.groups, -1)).masked_fill(barred[:, :, None], -torch.inf).flatten(1)


def _group_scores(logits: Tensor, workload: Workload) -> Tensor:
    """Megatron's rule, which for DeepSeek-V3's shape is DeepSeek's: the sum of the group's best few."""
    by_group = logits.detach().unflatten(1, (workload.groups, -1))
    return by_group.topk(workload.top_k // workload.kept_groups).values.sum(2)


def _gap(scores: Tensor, kept: int) -> Tensor:
    best = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).topk(kept + 1).values
    return best[:, -2] - best[:, -1]
