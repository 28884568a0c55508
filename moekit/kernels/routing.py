"""From logits to each token's experts and weights, and the sums that the router's losses are made of."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.activations import working_dtype
from moekit.kernels.permutation import count_slots
from moekit.kernels.selection import group_limited_top_k, top_k

MOST_LANES = 4096  # that the Triton kernel takes
EPSILON = 1e-20  # added to a sum of scores, as in Megatron
TINY = 1e-37  # keeps a square root's slope finite


class TopKRule(NamedTuple):
    k: int
    pre_softmax: bool = False  # softmax over all experts, instead of over the chosen ones
    scale: float = 1.0
    losses: bool = True  # whether to compute their sums
    # A token may use only some of `num_groups` equal runs of experts: those whose best experts add up to most.
    num_groups: int = 1
    kept_groups: int = 1
    experts_per_group_score: int = 1
    score: str = "softmax"  # or "sigmoid" or "sqrtsoftplus"

    @property
    def limits_groups(self) -> bool:
        return self.kept_groups < self.num_groups

    @property
    def normalises(self) -> bool:
        """Whether a token's weights are made to add up to `scale`."""
        return not self.pre_softmax if self.score == "softmax" else self.k > 1

    def lanes(self, num_experts: int) -> tuple[int, int]:
        """The number of groups, and of experts in each, padded to powers of two for the kernel."""
        return 1 << (self.num_groups - 1).bit_length(), 1 << (num_experts // self.num_groups - 1).bit_length()


class TopK(NamedTuple):
    """Floats are in at least fp32. Padding has id -1 and weight 0, and is in no sum."""

    ids: Tensor  # [T, k] int64, best first
    weights: Tensor  # [T, k]
    counts: Tensor  # [E] int64
    free_counts: Tensor  # [E] int64, of the choices made without bias or group limit, as Megatron's balance loss counts
    prob_sums: Tensor  # [E], of `probabilities`
    square_sum: Tensor  # [], of each token's squared log-sum-exp

    @classmethod
    def without_losses(cls, ids: Tensor, weights: Tensor, counts: Tensor) -> "TopK":
        return cls(ids, weights, counts, counts.new_empty(0), weights.new_empty(0), weights.new_empty(0))


class TopKGradients(NamedTuple):
    weights: Tensor
    prob_sums: Tensor | None
    square_sum: Tensor | None


def route(logits: Tensor, padding: Tensor | None, bias: Tensor | None, rule: TopKRule) -> TopK:
    """Route `logits` [T, E]. `padding` [T] is True for the tokens to leave out. `bias` [E] sways only the choice."""
    logits = logits.to(working_dtype(logits.dtype))
    num_experts = logits.shape[1]
    scores = scores_of(logits, rule)
    biased = scores if bias is None else scores + bias
    if rule.limits_groups:
        ids = group_limited_top_k(biased, rule.k, rule.num_groups, rule.kept_groups, rule.experts_per_group_score)
    else:
        ids = top_k(biased, rule.k)
    weights = fill_padding(weights_of(scores, ids, rule), padding)
    ids = fill_padding(ids, padding, -1)
    counts = count_slots(ids, num_experts)
    if not rule.losses:
        return TopK.without_losses(ids, weights, counts)

    if rule.limits_groups or bias is not None:
        free_counts = count_slots(fill_padding(top_k(scores, rule.k), padding, -1), num_experts)
    else:
        free_counts = counts.clone()  # an op's results may not share memory
    softmax, log_sum_exp = _softmax_and_log_sum_exp(logits)
    prob_sums = fill_padding(softmax if rule.score == "softmax" else _shares(scores), padding).sum(0)
    square_sum = fill_padding(log_sum_exp.square_(), padding).sum()
    return TopK(ids, weights, counts, free_counts, prob_sums, square_sum)


def scores_of(logits: Tensor, rule: TopKRule) -> Tensor:
    """[T, E]: what experts are ranked by."""
    if rule.score == "softmax":
        return logits.softmax(1) if rule.pre_softmax else logits
    return logits.sigmoid() if rule.score == "sigmoid" else F.softplus(logits).clamp(min=TINY).sqrt()


def weights_of(scores: Tensor, ids: Tensor, rule: TopKRule) -> Tensor:
    """[T, k]: the weights of the experts `ids`."""
    weights = scores.gather(1, ids)
    if rule.normalises:
        weights = weights.softmax(1) if rule.score == "softmax" else _shares(weights)
    return weights if rule.scale == 1 else weights * rule.scale


def probabilities(logits: Tensor, rule: TopKRule) -> Tensor:
    """[T, E]: what the balance losses take for each expert's probability."""
    return logits.softmax(1) if rule.score == "softmax" else _shares(scores_of(logits, rule))


def by_autograd(logits: Tensor, ids: Tensor, rule: TopKRule) -> TopKGradients:
    """Those of `route`'s results that have a gradient, given its `ids`, in ops that have derivatives of any order."""
    padding = ids[:, 0] < 0
    logits = fill_padding(logits.to(working_dtype(logits.dtype)), padding)
    return TopKGradients(
        fill_padding(weights_of(scores_of(logits, rule), ids.clamp(min=0), rule), padding),
        fill_padding(probabilities(logits, rule), padding).sum(0),
        fill_padding(logits.logsumexp(1, keepdim=True).square(), padding).sum(),
    )


def route_backward(logits: Tensor, ids: Tensor, gradients: TopKGradients, rule: TopKRule) -> Tensor:
    """The logits' gradient, in their dtype."""
    wide = logits.to(gradients.weights.dtype)
    columns = ids.clamp(min=0)
    scores = scores_of(wide, rule)
    is_softmax = rule.score == "softmax"
    dweights = gradients.weights if rule.scale == 1 else gradients.weights * rule.scale
    if rule.normalises:
        chosen = scores.gather(1, columns)
        dweights = _through_softmax(chosen.softmax(1), dweights) if is_softmax else _through_shares(chosen, dweights)
    dscores = wide.new_zeros(wide.shape).scatter_(1, columns, dweights)
    if is_softmax:
        dlogits = _through_softmax(scores, dscores) if rule.pre_softmax else dscores
    else:
        if gradients.prob_sums is not None:
            dscores += _through_shares(scores, gradients.prob_sums)
        dlogits = dscores.mul_(scores * (1 - scores) if rule.score == "sigmoid" else wide.sigmoid() / (2 * scores))

    dprobs = gradients.prob_sums if is_softmax else None
    if dprobs is not None or gradients.square_sum is not None:
        softmax, log_sum_exp = _softmax_and_log_sum_exp(wide)
        if dprobs is not None:
            dlogits += _through_softmax(softmax, dprobs)
        if gradients.square_sum is not None:
            dlogits.addcmul_(softmax, log_sum_exp.mul_(gradients.square_sum), value=2)
    return dlogits.masked_fill_(ids[:, :1] < 0, 0).to(logits.dtype)


def _softmax_and_log_sum_exp(logits: Tensor) -> tuple[Tensor, Tensor]:
    """[T, E] and [T, 1], from one set of exponentials."""
    largest = logits.amax(1, keepdim=True)
    exponentials = (logits - largest).exp_()
    total = exponentials.sum(1, keepdim=True)
    return exponentials.div_(total), total.log_().add_(largest)


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + EPSILON)


def _through_shares(scores: Tensor, dshares: Tensor) -> Tensor:
    return (dshares - torch.sum(_shares(scores) * dshares, 1, keepdim=True)) / (scores.sum(1, keepdim=True) + EPSILON)


def _through_softmax(probs: Tensor, dprobs: Tensor) -> Tensor:
    return probs * (dprobs - torch.sum(probs * dprobs, 1, keepdim=True))


def fill_padding(per_token: Tensor, padding: Tensor | None, value: int = 0) -> Tensor:
    """Fill the padding rows of a [T, n] tensor by selection: they may hold NaN, and 0 × NaN is NaN."""
    return per_token if padding is None else per_token.masked_fill(padding[:, None], value)
