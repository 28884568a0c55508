"""From logits to each token's experts and weights, and the sums that the router's losses are made of."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.activations import working_dtype
from moekit.kernels.permutation import count_slots
from moekit.kernels.selection import group_limited_top_k, top_k

MOST_LANES = 4096  # that the Triton kernel takes
TAIL = -30.0  # below this logit, sigmoid and softplus are exp to 13 digits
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
    is_free = bias is None and not rule.limits_groups
    # Scores have the logits' order, but those of very low or very high logits round to equal numbers.
    ids = top_k(logits, rule.k) if is_free else _swayed_top_k(logits, bias, rule)
    weights = fill_padding(weights_of(logits, ids, rule), padding)
    ids = fill_padding(ids, padding, -1)
    counts = count_slots(ids, num_experts)
    if not rule.losses:
        return TopK.without_losses(ids, weights, counts)

    if is_free:
        free_counts = counts.clone()  # an op's results may not share memory
    else:
        free_counts = count_slots(fill_padding(top_k(logits, rule.k), padding, -1), num_experts)
    softmax, log_sum_exp = _softmax_and_log_sum_exp(logits)
    prob_sums = fill_padding(softmax if rule.score == "softmax" else probabilities(logits, rule), padding).sum(0)
    square_sum = fill_padding(log_sum_exp.square_(), padding).sum()
    return TopK(ids, weights, counts, free_counts, prob_sums, square_sum)


def _swayed_top_k(logits: Tensor, bias: Tensor | None, rule: TopKRule) -> Tensor:
    scores = _scores(logits, rule) if bias is None else _scores(logits, rule) + bias
    if rule.limits_groups:
        return group_limited_top_k(scores, rule.k, rule.num_groups, rule.kept_groups, rule.experts_per_group_score)
    return top_k(scores, rule.k)


def weights_of(logits: Tensor, ids: Tensor, rule: TopKRule) -> Tensor:
    """[T, k]: the weights of the experts `ids`."""
    weights = probabilities(logits.gather(1, ids), rule) if rule.normalises else _scores(logits, rule).gather(1, ids)
    return weights if rule.scale == 1 else weights * rule.scale


def probabilities(logits: Tensor, rule: TopKRule) -> Tensor:
    """Each score's share of its row. Over all the experts, the balance losses take it for their probabilities."""
    if rule.score == "softmax":
        return _finite(logits).softmax(1)
    scores = _scores(_lifted(logits), rule)
    return scores / scores.sum(1, keepdim=True)


def by_autograd(logits: Tensor, ids: Tensor, rule: TopKRule) -> TopKGradients:
    """Those of `route`'s results that have a gradient, given its `ids`, in ops that have derivatives of any order."""
    padding = ids[:, 0] < 0
    logits = fill_padding(logits.to(working_dtype(logits.dtype)), padding)
    largest = _finite(logits.detach().amax(1, keepdim=True))  # without it the gradient loses digits to large logits
    log_sum_exp = (logits - largest).logsumexp(1, keepdim=True) + largest
    return TopKGradients(
        fill_padding(weights_of(logits, ids.clamp(min=0), rule), padding),
        fill_padding(probabilities(logits, rule), padding).sum(0),
        fill_padding(log_sum_exp.square(), padding).sum(),
    )


def route_backward(logits: Tensor, ids: Tensor, gradients: TopKGradients, rule: TopKRule) -> Tensor:
    """The logits' gradient, in their dtype."""
    wide = logits.to(gradients.weights.dtype)
    columns = ids.clamp(min=0)
    is_softmax = rule.score == "softmax"
    dweights = gradients.weights if rule.scale == 1 else gradients.weights * rule.scale
    if rule.normalises:
        dweights = _through_probabilities(wide.gather(1, columns), dweights, rule)
    dlogits = wide.new_zeros(wide.shape).scatter_(1, columns, dweights)
    if not rule.normalises:
        scores = _scores(wide, rule)
        dlogits = _through_softmax(scores, dlogits) if is_softmax else dlogits.mul_(_slopes(wide, scores, rule))
    if not is_softmax and gradients.prob_sums is not None:
        dlogits += _through_probabilities(wide, gradients.prob_sums, rule)

    dprobs = gradients.prob_sums if is_softmax else None
    if dprobs is not None or gradients.square_sum is not None:
        softmax, log_sum_exp = _softmax_and_log_sum_exp(wide)
        if dprobs is not None:
            dlogits += _through_softmax(softmax, dprobs)
        if gradients.square_sum is not None:
            dlogits.addcmul_(softmax, log_sum_exp.mul_(gradients.square_sum), value=2)
    return dlogits.masked_fill_(ids[:, :1] < 0, 0).to(logits.dtype)


def _scores(logits: Tensor, rule: TopKRule) -> Tensor:
    if rule.score == "softmax":
        return _finite(logits).softmax(1) if rule.pre_softmax else logits
    return logits.sigmoid() if rule.score == "sigmoid" else F.softplus(logits).clamp(min=TINY).sqrt()


def _slopes(logits: Tensor, scores: Tensor, rule: TopKRule) -> Tensor:
    """Of `scores` other than softmax."""
    return scores * (1 - scores) if rule.score == "sigmoid" else logits.sigmoid() / (2 * scores)


def _finite(logits: Tensor) -> Tensor:
    """Infinite logits as the most extreme finite ones, so that they tie where inf − inf would be NaN."""
    most = torch.finfo(logits.dtype).max
    return logits.clamp(-most, most)


def _lifted(logits: Tensor) -> Tensor:
    """Each row moved up until its largest is at least `TAIL`. Its scores keep their ratios, and have a sum above 0."""
    logits = _finite(logits)
    largest = logits.detach().amax(1, keepdim=True)
    return torch.where(largest < TAIL, logits - largest + TAIL, logits)


def _softmax_and_log_sum_exp(logits: Tensor) -> tuple[Tensor, Tensor]:
    """[T, E] and [T, 1], from one set of exponentials."""
    largest = logits.amax(1, keepdim=True)
    exponentials = _finite(logits).sub_(_finite(largest)).exp_()
    total = exponentials.sum(1, keepdim=True)
    return exponentials.div_(total), total.log_().add_(largest)


def _through_probabilities(logits: Tensor, dprobs: Tensor, rule: TopKRule) -> Tensor:
    if rule.score == "softmax":
        return _through_softmax(probabilities(logits, rule), dprobs)
    lifted = _lifted(logits)
    scores = _scores(lifted, rule)
    total = scores.sum(1, keepdim=True)
    return (dprobs - torch.sum(scores / total * dprobs, 1, keepdim=True)) * (_slopes(lifted, scores, rule) / total)


def _through_softmax(probs: Tensor, dprobs: Tensor) -> Tensor:
    return probs * (dprobs - torch.sum(probs * dprobs, 1, keepdim=True))


def fill_padding(per_token: Tensor, padding: Tensor | None, value: int = 0) -> Tensor:
    """Fill the padding rows of a [T, n] tensor by selection: they may hold NaN, and 0 × NaN is NaN."""
    return per_token if padding is None else per_token.masked_fill(padding[:, None], value)
