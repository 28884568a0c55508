"""From logits to ids, weights and the losses' sums in one kernel, and back in another. The twins are in routing.py.

A program holds whole rows of logits, with each group padded to a power of two. It leaves its own sums over
tokens, which a small kernel then adds up. One more adds a call to the router's running totals.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.triton.tiles import ALL_REGISTERS
from moekit.kernels.launch import Constants, cdiv, constants, launch, next_power_of_2, rounded, steps
from moekit.kernels.route.routing import TAIL, TINY, TopK, TopKGradients, TopKRule

_ELEMENTS = 1024  # per program, if a row is no longer than that
_SUMMED_EXPERTS = 8  # per program of the last sum
_MOST = tl.constexpr(torch.finfo(torch.float32).max)
_TAIL = tl.constexpr(TAIL)
_TINY = tl.constexpr(TINY)


def route(logits: Tensor, padding: Tensor | None, bias: Tensor | None, rule: TopKRule) -> TopK:
    count, experts = logits.shape
    tokens, settings, options = _block(rule, experts, *rule.lanes(experts))
    programs = cdiv(count, tokens)
    result = TopK.empty(logits, rule)
    counts = logits.new_empty(programs, experts, dtype=torch.int32)
    probs = result.weights.new_empty(programs, experts)
    parts = TopK(result.ids, result.weights, counts, torch.empty_like(counts), probs, probs.new_empty(programs))
    inputs = [None if each is None else each.contiguous() for each in (logits, padding, bias)]
    launch(_route, programs, parts, *inputs, count, rule.scale, settings, **options)
    sizes = constants(experts=experts, losses=rule.losses, parts=256, lanes=_SUMMED_EXPERTS)
    launch(_add_up, cdiv(experts, _SUMMED_EXPERTS), result, parts, programs, sizes, maxnreg=ALL_REGISTERS)
    return result


def route_backward(logits: Tensor, ids: Tensor, gradients: TopKGradients, rule: TopKRule) -> Tensor:
    count, experts = logits.shape
    tokens, settings, options = _block(rule, experts, 1, next_power_of_2(experts))
    out = logits.new_empty(logits.shape)
    losses = [None if each is None else each.contiguous() for each in gradients[1:]]
    given = TopKGradients(gradients.weights.contiguous(), *losses)
    arguments = (out, logits.contiguous(), ids, given, count, rule.scale, settings)
    launch(_route_backward, cdiv(count, tokens), *arguments, **options)
    return out


@lru_cache(64)
def _block(rule: TopKRule, experts: int, group_lanes: int, expert_lanes: int) -> tuple[int, Constants, dict[str, int]]:
    """The tokens of one program, the kernels' `C`, and Triton's options."""
    lanes = group_lanes * expert_lanes
    tokens = min(max(_ELEMENTS // lanes, 1), 64)
    fields = rule._asdict() | {"normalises": rule.normalises, "limits_groups": rule.limits_groups}
    del fields["scale"]  # so that a new one compiles nothing
    settings = constants(**fields, experts=experts, tokens=tokens, lanes=lanes, expert_lanes=expert_lanes)
    warps, registers = (4, ALL_REGISTERS) if lanes <= _ELEMENTS else (16, 128)  # a block has 2¹⁶ registers in all
    return tokens, settings, {"num_warps": warps, "maxnreg": registers}


@triton.jit
def _finite(logits: tl.tensor) -> tl.tensor:
    return tl.where(logits > _MOST, _MOST, tl.where(logits < -_MOST, -_MOST, logits))


@triton.jit
def _softmax(logits: tl.tensor, among: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Over the lanes `among`, with zeros in the others. Also the log of the sum of exponentials."""
    largest = tl.max(tl.where(among, logits, -float("inf")), 1, keep_dims=True)
    exponentials = tl.exp(tl.where(among, _finite(logits) - _finite(largest), -float("inf")))
    total = tl.sum(exponentials, 1, keep_dims=True)
    return tl.where(among, exponentials / total, 0.0), largest + tl.log(total)


@triton.jit
def _score(logits: tl.tensor, SCORE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A score other than softmax, and its slope."""
    sigmoid = 1 / (1 + tl.exp(-logits))
    if SCORE == "sigmoid":
        return sigmoid, sigmoid * (1 - sigmoid)
    else:
        u = tl.exp(-tl.abs(logits))
        log1p = tl.where(u < 0.03, u * (1 - u * (1 / 2 - u * (1 / 3 - u / 4))), tl.log(1 + u))
        softplus = tl.where(logits < 0, 0.0, logits) + log1p
        root = tl.sqrt(tl.where(softplus < _TINY, _TINY, softplus))
        return root, sigmoid / (2 * root)


@triton.jit
def _shares(logits: tl.tensor, among: tl.tensor, SCORE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each score over the sum of the lanes `among`, with zeros in the others. Also each slope over that sum."""
    logits = _finite(logits)
    largest = tl.max(tl.where(among, logits, -_MOST), 1, keep_dims=True)
    scores, slopes = _score(tl.where(among & (largest < _TAIL), logits - largest + _TAIL, logits), SCORE)
    total = tl.sum(tl.where(among, scores, 0.0), 1, keep_dims=True)
    return tl.where(among, scores / total, 0.0), slopes / total


@triton.jit
def _through_shares(logits: tl.tensor, among: tl.tensor, dshares: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    shares, slopes = _shares(logits, among, SCORE)
    return tl.where(among, (dshares - tl.sum(shares * dshares, 1, keep_dims=True)) * slopes, 0.0)


@triton.jit
def _rank_best(scores: tl.tensor, among: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """0 for each row's best lane `among`, 1 for the next, up to COUNT lanes, and -1 for the rest.

    Ties go to the lower lane, and NaN counts as best, so COUNT lanes are chosen whatever the scores.
    """
    scores = tl.where(scores == scores, scores, float("inf"))
    lane = tl.arange(0, scores.shape[1])[None, :]
    ranks = tl.full(scores.shape, -1, tl.int32)
    for rank in range(COUNT):
        left = among & (ranks < 0)
        best = tl.max(tl.where(left, scores, -float("inf")), 1, keep_dims=True)
        first = tl.min(tl.where(left & (scores == best), lane, scores.shape[1]), 1, keep_dims=True)
        ranks = tl.where(lane == first, rank, ranks)
    return ranks


@triton.jit
def _in_best_groups(scores: tl.tensor, is_expert: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Which lanes are in the groups whose best scores have the largest sums."""
    GROUPS: tl.constexpr = C.lanes // C.expert_lanes  # padded
    by_group = scores.reshape(C.tokens * GROUPS, C.expert_lanes)
    among = tl.broadcast_to(is_expert, scores.shape).reshape(C.tokens * GROUPS, C.expert_lanes)
    ranks = _rank_best(by_group, among, C.experts_per_group_score)
    sums = tl.zeros([C.tokens * GROUPS], tl.float32)
    for rank in range(C.experts_per_group_score):  # best first, so that groups with the same scores tie exactly
        sums += tl.sum(tl.where(ranks == rank, by_group, 0.0), 1)
    is_group = tl.arange(0, GROUPS)[None, :] < C.num_groups
    kept = _rank_best(sums.reshape(C.tokens, GROUPS), is_group, C.kept_groups) >= 0
    return tl.broadcast_to(kept[:, :, None], C.tokens, GROUPS, C.expert_lanes).reshape(C.tokens, C.lanes)


@triton.jit(do_not_specialize=["count"])
def _route(
    out: TopK,
    logits_in: tl.tensor,
    padding: "tl.tensor | None",
    bias: "tl.tensor | None",
    count: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The sums in `out` have a row for each program."""
    program = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, C.lanes)[None, :]
    tokens = program * C.tokens + tl.arange(0, C.tokens)[:, None]
    experts = lane // C.expert_lanes * (C.experts // C.num_groups) + lane % C.expert_lanes
    is_expert = (lane // C.expert_lanes < C.num_groups) & (lane % C.expert_lanes < C.experts // C.num_groups)
    real = tokens < count
    if padding is not None:
        real &= tl.load(padding + tokens, real, other=1) == 0
    logits = tl.load(logits_in + tokens * C.experts + experts, real & is_expert, other=0).to(tl.float32)

    probs, log_sum = _softmax(logits, is_expert)
    if C.score == "softmax":
        scores = logits if C.normalises else probs
    else:
        scores = _score(logits, C.score)[0]
        probs = _shares(logits, is_expert, C.score)[0]
    biased = scores if C.limits_groups or bias is not None else logits
    allowed = is_expert
    if bias is not None:
        biased += tl.load(bias + experts, is_expert, other=0)
    if C.limits_groups:
        allowed &= _in_best_groups(biased, is_expert, C)
    ranks = _rank_best(biased, allowed, C.k)
    chosen = ranks >= 0
    weights = scores
    if C.normalises:
        weights = _softmax(logits, chosen)[0] if C.score == "softmax" else _shares(logits, chosen, C.score)[0]
    starts = tokens * C.k
    tl.store(out.ids + starts + ranks, tl.where(real, experts, -1), chosen & (tokens < count))
    tl.store(out.weights + starts + ranks, tl.where(real, weights * scale, 0.0), chosen & (tokens < count))

    cells = program * C.experts + experts
    tl.store(out.counts + cells, tl.sum((chosen & real).to(tl.int32), 0, keep_dims=True), is_expert)
    if C.losses:
        if C.limits_groups or bias is not None:
            chosen = _rank_best(logits, is_expert, C.k) >= 0
        tl.store(out.free_counts + cells, tl.sum((chosen & real).to(tl.int32), 0, keep_dims=True), is_expert)
        tl.store(out.prob_sums + cells, tl.sum(tl.where(real, probs, 0.0), 0, keep_dims=True), is_expert)
        tl.store(out.square_sum + program, tl.sum(tl.where(real, log_sum * log_sum, 0.0)))


@triton.jit(do_not_specialize=["num_parts"])
def _add_up(out: TopK, parts: TopK, num_parts: tl.tensor, C: tl.constexpr) -> None:
    """The sums of `_route`'s parts, in a fixed order."""
    experts = tl.program_id(0) * C.lanes + tl.arange(0, C.lanes)
    count_sums = tl.zeros([C.parts, C.lanes], tl.int32)
    free_count_sums = tl.zeros([C.parts, C.lanes], tl.int32)
    prob_sums = tl.zeros([C.parts, C.lanes], tl.float32)
    square_sums = tl.zeros([C.parts], tl.float32)
    for first in steps(0, num_parts, C.parts):
        rows = first + tl.arange(0, C.parts)
        cells = rows.to(tl.int64)[:, None] * C.experts + experts[None, :]
        real = (rows < num_parts)[:, None] & (experts < C.experts)[None, :]
        count_sums += tl.load(parts.counts + cells, real, other=0)
        if C.losses:
            free_count_sums += tl.load(parts.free_counts + cells, real, other=0)
            prob_sums += tl.load(parts.prob_sums + cells, real, other=0)
            square_sums += tl.load(parts.square_sum + rows, rows < num_parts, other=0)
    tl.store(out.counts + experts, tl.sum(count_sums, 0), experts < C.experts)
    if C.losses:
        tl.store(out.free_counts + experts, tl.sum(free_count_sums, 0), experts < C.experts)
        tl.store(out.prob_sums + experts, tl.sum(prob_sums, 0), experts < C.experts)
        tl.store(out.square_sum, tl.sum(square_sums), tl.program_id(0) == 0)


@triton.jit(do_not_specialize=["count"])
def _route_backward(
    out: tl.tensor,
    logits_in: tl.tensor,
    ids: tl.tensor,
    given: TopKGradients,
    count: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * C.tokens + tl.arange(0, C.tokens)[:, None]
    experts = tl.arange(0, C.lanes)[None, :]
    real = tl.load(ids + tokens * C.k, tokens < count, other=-1) >= 0
    logits = tl.load(logits_in + tokens * C.experts + experts, real & (experts < C.experts), other=0).to(tl.float32)
    probs, log_sum = _softmax(logits, experts < C.experts)

    chosen = tl.zeros([C.tokens, C.lanes], tl.int1)
    spread = tl.zeros([C.tokens, C.lanes], tl.float32)
    for slot in range(C.k):
        here = experts == tl.load(ids + tokens * C.k + slot, real, other=0).to(tl.int32)
        chosen |= here
        spread = tl.where(here, scale * tl.load(given.weights + tokens * C.k + slot, real, other=0), spread)
    if given.prob_sums is not None:
        dprobs = tl.load(given.prob_sums + experts, experts < C.experts, other=0)

    if C.score == "softmax":
        weights = _softmax(logits, chosen)[0] if C.normalises else probs
        dlogits = weights * (spread - tl.sum(weights * spread, 1, keep_dims=True))
        if given.prob_sums is not None:
            dlogits += probs * (dprobs - tl.sum(probs * dprobs, 1, keep_dims=True))
    else:
        if C.normalises:
            dlogits = _through_shares(logits, chosen, spread, C.score)
        else:
            dlogits = spread * _score(logits, C.score)[1]
        if given.prob_sums is not None:
            dlogits += _through_shares(logits, experts < C.experts, dprobs, C.score)
    if given.square_sum is not None:
        dlogits += probs * (2 * tl.load(given.square_sum) * log_sum)
    tl.store(
        out + tokens * C.experts + experts,
        rounded(tl.where(real, dlogits, 0.0), out),
        (tokens < count) & (experts < C.experts),
    )


def add_to_totals(
    count_totals: Tensor,
    loss_totals: Tensor,
    load: Tensor | None,
    counts: Tensor,
    num_tokens: int | Tensor,
    k: int,
    losses: list[Tensor],
) -> None:
    settings = constants(k=k, losses=len(losses), tokens_on_device=isinstance(num_tokens, Tensor))
    totals = (count_totals, loss_totals, load)
    launch(_add_to_totals, 1, *totals, counts.contiguous(), num_tokens, tuple(losses) or None, counts.numel(), settings)


@triton.jit
def _add(totals: tl.tensor, amounts: tl.tensor, mask: tl.tensor) -> None:
    before = tl.load(totals, mask, other=0)
    tl.store(totals, before + amounts.to(before.dtype), mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _add_to_totals(
    count_totals: tl.tensor,
    loss_totals: tl.tensor,
    load: "tl.tensor | None",
    counts: tl.tensor,
    num_tokens: tl.tensor,
    losses: "tuple[tl.tensor, ...]",
    num_experts: tl.tensor,
    C: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = 256  # no fewer than there are threads, or two would read and write one element
    lanes = tl.arange(0, BLOCK)
    for first in steps(0, num_experts, BLOCK):
        experts = first + lanes
        amounts = tl.load(counts + experts, experts < num_experts, other=0)
        _add(count_totals + experts, amounts, experts < num_experts)
        if load is not None:
            _add(load + experts, amounts, experts < num_experts)

    tokens = tl.load(num_tokens) if C.tokens_on_device else tl.cast(num_tokens, tl.int64)
    _add(count_totals + num_experts + lanes, tl.where(lanes == 0, tokens * C.k, tokens > 0), lanes <= (C.losses > 0))
    for index in tl.static_range(C.losses):
        _add(loss_totals + lanes, tl.load(losses[index]), lanes == index)
