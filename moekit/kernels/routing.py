"""From logits to each token's experts and weights, and the sums that the router's losses are made of."""

from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels.activations import working_dtype
from moekit.kernels.permutation import count_slots
from moekit.kernels.selection import group_limited_top_k, top_k

MOST_LANES = 4096  # that the Triton kernel takes


class Rule(NamedTuple):
    k: int
    pre_softmax: bool = False  # softmax over all experts, instead of over the chosen ones
    scale: float = 1.0
    losses: bool = True  # whether to compute their sums
    # A token may use only `keep` of `num_groups` equal runs of experts: those whose `few` best add up to most.
    num_groups: int = 1
    keep: int = 1
    few: int = 1

    def lanes(self, num_experts: int) -> tuple[int, int]:
        """The number of groups, and of experts in each, padded to powers of two for the kernel."""
        return 1 << (self.num_groups - 1).bit_length(), 1 << (num_experts // self.num_groups - 1).bit_length()


class Routed(NamedTuple):
    """Floats are in at least fp32. Padding has id -1 and weight 0, and is in no sum."""

    ids: Tensor  # [T, k] int64, best first
    weights: Tensor  # [T, k]
    counts: Tensor  # [E] int64
    free_counts: Tensor  # [E] int64, of the choices made without the group limit, as Megatron's balance loss counts
    prob_sums: Tensor  # [E], of the softmax over all experts
    square_sum: Tensor  # [], of each token's squared log-sum-exp

    @classmethod
    def without_losses(cls, ids: Tensor, weights: Tensor, counts: Tensor) -> "Routed":
        return cls(ids, weights, counts, counts.new_empty(0), weights.new_empty(0), weights.new_empty(0))


class RoutedGradients(NamedTuple):
    weights: Tensor
    prob_sums: Tensor | None
    square_sum: Tensor | None


def route(logits: Tensor, padding: Tensor | None, rule: Rule) -> Routed:
    """Route `logits` [T, E]. `padding` [T] is True for the tokens to leave out."""
    logits, num_experts = logits.to(working_dtype(logits.dtype)), logits.shape[1]
    scores = logits.softmax(1) if rule.pre_softmax else logits
    limited = rule.keep < rule.num_groups
    ids = (
        group_limited_top_k(scores, rule.k, rule.num_groups, rule.keep, rule.few) if limited else top_k(scores, rule.k)
    )
    weights = scores.gather(1, ids) if rule.pre_softmax else logits.gather(1, ids).softmax(1)
    if rule.scale != 1:
        weights *= rule.scale
    ids, weights = fill_padding(ids, padding, -1), fill_padding(weights, padding)
    counts = count_slots(ids, num_experts)
    if not rule.losses:
        return Routed.without_losses(ids, weights, counts)

    free_counts = count_slots(fill_padding(top_k(scores, rule.k), padding, -1) if limited else ids, num_experts)
    probs = scores if rule.pre_softmax else logits.softmax(1)
    squares = logits.logsumexp(1, keepdim=True).square()
    return Routed(
        ids, weights, counts, free_counts, fill_padding(probs, padding).sum(0), fill_padding(squares, padding).sum()
    )


def route_backward(logits: Tensor, ids: Tensor, gradients: RoutedGradients, rule: Rule) -> Tensor:
    """The logits' gradient, in their dtype."""
    wide, columns = logits.to(gradients.weights.dtype), ids.clamp(min=0)
    probs, dweights = wide.softmax(1), gradients.weights * rule.scale
    if not rule.pre_softmax:
        dweights = _through_softmax(wide.gather(1, columns).softmax(1), dweights)
    dlogits = wide.new_zeros(wide.shape).scatter_(1, columns, dweights)
    if rule.pre_softmax:
        dlogits = _through_softmax(probs, dlogits)
    if gradients.prob_sums is not None:
        dlogits += _through_softmax(probs, gradients.prob_sums)
    if gradients.square_sum is not None:
        dlogits += probs * (2 * gradients.square_sum * wide.logsumexp(1, keepdim=True))
    return fill_padding(dlogits, ids[:, 0] < 0).to(logits.dtype)


def _through_softmax(probs: Tensor, dprobs: Tensor) -> Tensor:
    return probs * (dprobs - torch.sum(probs * dprobs, 1, keepdim=True))


def fill_padding(per_token: Tensor, padding: Tensor | None, value: int = 0) -> Tensor:
    """Fill the padding rows of a [T, n] tensor by selection: they may hold NaN, and 0 × NaN is NaN."""
    return per_token if padding is None else per_token.masked_fill(padding[:, None], value)
