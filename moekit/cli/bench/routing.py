"""Top-k routing and its balance loss in plain torch, for the reference and for contenders that bring only experts."""

import torch
from torch import Tensor

from moekit.cli.bench.workloads import Workload


def route(logits: Tensor, workload: Workload) -> tuple[Tensor, Tensor]:
    """[T, E] -> expert ids and weights, both [T, k]."""
    chosen, ids = allowed(logits, workload).topk(workload.top_k)
    return ids, logits.softmax(1).gather(1, ids) if workload.pre_softmax else chosen.softmax(1)


def count_routes(ids: Tensor, workload: Workload) -> Tensor:
    """[E]. Unlike `bincount`, this does not make the host wait."""
    return ids.float().histc(workload.experts, 0, workload.experts)


def balance_loss(logits: Tensor, counts: Tensor, workload: Workload) -> Tensor:
    """Megatron's `aux_loss`, without its coefficient. `counts` [E] are those of the routes that were chosen."""
    if workload.limited:  # Megatron counts the routes that the tokens would take without the limit
        counts = count_routes(logits.detach().topk(workload.top_k).indices, workload)
    return (logits.softmax(1).sum(0) * counts).sum() * (workload.experts / (workload.tokens * workload.rows))


def margins(logits: Tensor, workload: Workload) -> Tensor:
    """[T]: by how much each token's last chosen expert, or group, beats the first that is left out."""
    margin = _gap(allowed(logits, workload), workload.top_k)
    if workload.as_megatron:  # for the counts of `balance_loss`
        margin = margin.minimum(_gap(logits, workload.top_k))
    return margin.minimum(_gap(_group_scores(logits, workload), workload.kept_groups)) if workload.limited else margin


def allowed(logits: Tensor, workload: Workload) -> Tensor:
    """`logits`, with the lowest value for the groups that a token may not use.

    That value is finite, since SonicMoE's top-k writes each expert's id into the last bits of its logit.
    """
    if not workload.limited:
        return logits
    scores = _group_scores(logits, workload)
    barred = torch.ones_like(scores, dtype=torch.bool).scatter_(1, scores.topk(workload.kept_groups).indices, False)
    lowest = torch.finfo(logits.dtype).min
    return logits.unflatten(1, (workload.groups, -1)).masked_fill(barred[:, :, None], lowest).flatten(1)


def _group_scores(logits: Tensor, workload: Workload) -> Tensor:
    """Megatron's rule, which for DeepSeek-V3's shape is DeepSeek's: the sum of the group's best few."""
    by_group = logits.detach().unflatten(1, (workload.groups, -1))
    return by_group.topk(workload.top_k // workload.kept_groups).values.sum(2)


def _gap(scores: Tensor, kept: int) -> Tensor:
    best = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).topk(kept + 1).values
    return best[:, -2] - best[:, -1]
