"""From logits to each token's experts and weights, and the sums that the router's losses and statistics are made of.

`choose_top_k` is the op. `route` and `route_backward` are its passes in torch, and routing_triton.py has their kernels.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels import backends, eager, invariant
from moekit.kernels.dtypes import working_dtype
from moekit.kernels.permute.permutation import count_slots

TAIL = -30.0  # below this logit, sigmoid and softplus are exp to 13 digits
TINY = 1e-37  # keeps a square root's slope finite
ROUTES_ASKED_FOR = -2  # places in `count_totals`, after a count per expert
CALLS_WITH_LOSSES = -1

_MOST_LANES = 4096  # the kernel holds a row of logits in registers, so torch takes longer ones
_MOST_SORTED = 2**9  # scores. Up to here a sort is as quick as anything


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

    @classmethod
    def empty(cls, logits: Tensor, rule: TopKRule) -> "TopK":
        count, experts = logits.shape
        ids = logits.new_empty(count, rule.k, dtype=torch.int64)
        weights = ids.new_empty(ids.shape, dtype=working_dtype(logits.dtype))
        counts = ids.new_empty(experts)
        if not rule.losses:
            return cls.without_losses(ids, weights, counts)
        return cls(ids, weights, counts, ids.new_empty(experts), weights.new_empty(experts), weights.new_empty(()))


class TopKGradients(NamedTuple):
    weights: Tensor
    prob_sums: Tensor | None
    square_sum: Tensor | None


def choose_top_k(logits: Tensor, padding: Tensor | None, bias: Tensor | None, backend: str, rule: TopKRule) -> TopK:
    """`route`, on a back end and with its gradient."""
    if eager.is_transformed():
        with eager.outside_transforms(logits) as (plain,):
            chosen = TopK(*_forward(plain, padding, bias, backend, *rule))
        return chosen._replace(**by_autograd(logits, chosen.ids, rule)._asdict())
    return TopK(*_route_op(logits, padding, bias, backend, *rule))


def route(logits: Tensor, padding: Tensor | None, bias: Tensor | None, rule: TopKRule) -> TopK:
    """Route `logits` [T, E]. `padding` [T] is True for the tokens to leave out. `bias` [E] sways only the choice."""
    logits = logits.to(working_dtype(logits.dtype))
    num_experts = logits.shape[1]
    is_free = bias is None and not rule.limits_groups
    # Scores have the logits' order, but those of very low or very high logits round to equal numbers.
    ids = top_k(logits, rule.k) if is_free else _swayed_top_k(logits, bias, rule)
    weights = weights_of(logits, ids, rule)
    if padding is not None:
        weights = fill_padding(weights, padding)
        ids = fill_padding(ids, padding, -1)
    counts = count_slots(ids, num_experts)
    if not rule.losses:
        return TopK.without_losses(ids, weights, counts)

    if is_free:
        free_counts = counts.clone()  # an op's results may not share memory
    else:
        free_counts = count_slots(fill_padding(top_k(logits, rule.k), padding, -1), num_experts)
    softmax, log_sum_exp = _softmax_and_log_sum_exp(logits)
    probs = softmax if rule.score == "softmax" else probabilities(logits, rule)
    if padding is not None:
        probs = fill_padding(probs, padding)
        log_sum_exp = fill_padding(log_sum_exp, padding)
    return TopK(ids, weights, counts, free_counts, probs.sum(0), log_sum_exp.square_().sum())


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


# Selection


def top_k(scores: Tensor, k: int) -> Tensor:
    """[T, E] in at least fp32 -> ids [T, k], best first. Equal scores go to the lower id."""
    is_readable = scores.is_cpu and (eager.is_plain(scores) or (invariant.is_on() and type(scores) is Tensor))
    ids = _one_by_one(scores, k) if is_readable and scores.numel() > _MOST_SORTED else None
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :k].contiguous() if ids is None else ids


def _one_by_one(scores: Tensor, k: int) -> Tensor | None:
    """Faster than torch's `topk`, which would also break ties as it likes. None if it cannot decide."""
    left = scores.numpy(force=True).copy()
    flat = left.reshape(-1)  # one index is quicker than two
    starts = np.arange(0, len(flat), left.shape[1])
    ids = np.empty((len(left), k), dtype=np.int64)
    for slot in range(k):
        ids[:, slot] = left.argmax(1)  # the first of equal scores, and a NaN before all
        best = starts + ids[:, slot]
        score = flat[best]
        flat[best] = -np.inf
    if (score == -np.inf).any():  # then an expert that was taken looked like those that were left
        return None
    return torch.from_numpy(ids)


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


# The op. A schema has no tuples, so a `TopKRule` is spread over the last arguments.


class RoutingCase(NamedTuple):
    dtype: torch.dtype
    num_experts: int
    rule: TopKRule
    padded: bool = False
    biased: bool = False


def _routing_case(dtype: torch.dtype, num_experts: int, rule: TopKRule, *flags: bool) -> RoutingCase | None:
    groups, size = rule.lanes(num_experts)
    if groups * size > _MOST_LANES:
        return None
    return RoutingCase(dtype, num_experts, rule._replace(scale=2.5), *flags)  # the scale compiles nothing new


_ROUTING = backends.TritonChoice("route.routing_triton", _routing_case)
_RESULTS = ", ".join(["Tensor"] * len(TopK._fields))
_RULE = (
    "int k, bool pre_softmax, float scale, bool losses, int num_groups, int kept_groups, int experts_per_group_score, "
    "str score"
)


def _forward(
    logits: Tensor, padding: Tensor | None, bias: Tensor | None, backend: str, *fields: Any
) -> tuple[Tensor, ...]:
    rule = TopKRule(*fields)
    padded = padding is not None
    if kernels := _ROUTING[backend, logits.device, logits.dtype, logits.shape[1], rule, padded, bias is not None]:
        return tuple(kernels.route(logits, padding, bias, rule))
    with eager.without_autocast(logits):
        return tuple(route(logits, padding, bias, rule))


def _logits_gradient(
    logits: Tensor, ids: Tensor, gradients: list[Any], padded: bool, biased: bool, backend: str, *fields: Any
) -> Tensor:
    rule = TopKRule(*fields)
    if kernels := _ROUTING[backend, logits.device, logits.dtype, logits.shape[1], rule, padded, biased]:
        return kernels.route_backward(logits, ids, TopKGradients(*gradients), rule)
    with eager.without_autocast(logits):
        return route_backward(logits, ids, TopKGradients(*gradients), rule)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, padding, bias, ctx.backend, *fields = inputs
    ctx.set_materialize_grads(False)  # a loss that is switched off then costs nothing
    ctx.save_for_backward(logits, TopK(*output).ids)
    ctx.padded = padding is not None
    ctx.biased = bias is not None
    ctx.rule = TopKRule(*fields)


def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    logits, ids = ctx.saved_tensors
    given = TopK(*grads)
    dweights = ids.new_zeros(ids.shape, dtype=working_dtype(logits.dtype)) if given.weights is None else given.weights
    gradients = [dweights, given.prob_sums, given.square_sum] if ctx.rule.losses else [dweights, None, None]
    if torch.is_grad_enabled() and logits.requires_grad and not torch.compiler.is_compiling():  # create_graph=True
        pairs = zip(by_autograd(logits, ids, ctx.rule), gradients, strict=True)
        outputs, used = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        (dlogits,) = torch.autograd.grad(outputs, logits, used, create_graph=True)  # type: ignore[arg-type]
    else:
        backward = _logits_gradient if eager.is_plain_inference(logits) else _backward_op
        dlogits = backward(logits, ids, gradients, ctx.padded, ctx.biased, ctx.backend, *ctx.rule)
    return dlogits, *[None] * (len(ctx.needs_input_grad) - 1)


_route_op = eager.DifferentiableOp(
    "moekit::route",
    _forward,
    fake=lambda logits, _padding, _bias, _backend, *fields: tuple(TopK.empty(logits, TopKRule(*fields))),
    save=_save,
    backward=_backward,
    schema=f"(Tensor logits, Tensor? padding, Tensor? bias, str backend, {_RULE}) -> ({_RESULTS})",
)
# torch leaves a dispatch mode as it enters an op, and the torch form of this one needs that mode.
torch.library.register_torch_dispatch("moekit::route", invariant.RowByRow, partial(invariant.stay_in_mode, _forward))
_backward_op = torch.library.custom_op(
    "moekit::route_backward",
    _logits_gradient,
    mutates_args=(),
    schema=f"(Tensor logits, Tensor ids, Tensor?[] gradients, bool padded, bool biased, str backend, {_RULE}) "
    "-> Tensor",
)
_backward_op.register_fake(lambda logits, *_: logits.new_empty(logits.shape))


# The router's running totals


class TotalsCase(NamedTuple):
    num_experts: int
    k: int
    num_losses: int
    has_load: bool = False
    padded: bool = False


_TOTALS = backends.TritonChoice("route.routing_triton", TotalsCase)


def add_to_totals(
    count_totals: Tensor,  # [E + 2] int64
    loss_totals: Tensor,  # [number of losses] fp64
    load: Tensor | None,  # [E] int64, a second total of `counts`
    counts: Tensor,  # [E] int64
    num_tokens: int | Tensor,
    k: int,
    losses: list[Tensor],  # a scalar for each of `loss_totals`, or none
    backend: str = "cpu",  # a traced call leaves it out
) -> None:
    """Add one call to the totals."""
    if backend != "cpu":
        kind = (counts.shape[0], k, len(losses), load is not None, isinstance(num_tokens, Tensor))
        if kernels := _TOTALS[(backend, counts.device, *kind)]:
            kernels.add_to_totals(count_totals, loss_totals, load, counts, num_tokens, k, losses)
            return
    count_totals[:ROUTES_ASKED_FOR].add_(counts)
    count_totals[ROUTES_ASKED_FOR].add_(num_tokens, alpha=k)
    if load is not None:
        load.add_(counts)
    if losses:
        count_totals[CALLS_WITH_LOSSES].add_(num_tokens > 0)
        loss_totals.add_(torch.stack(losses))
