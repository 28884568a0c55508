"""From logits to ids, weights and the losses' sums in one kernel, and back in another. The twins are in routing.py.

A program holds whole rows of logits, with each group padded to a power of two. It leaves its own sums over
tokens, which a small kernel then adds up. One more adds a call to the router's running totals.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.triton.tiles import ALL_REGISTERS
from moekit.kernels.launch import cdiv, launch, next_power_of_2, rounded, steps
from moekit.kernels.route.routing import TAIL, TINY, TopK, TopKGradients, TopKRule

_ELEMENTS = 1024  # per program, if a row is no longer than that
_SUMMED_EXPERTS = 8  # per program of the last sum
_MOST = tl.constexpr(torch.finfo(torch.float32).max)
_TAIL = tl.constexpr(TAIL)
_TINY = tl.constexpr(TINY)


def route(logits: Tensor, padding: Tensor | None, bias: Tensor | None, rule: TopKRule) -> TopK:
    count, experts = logits.shape
    groups, group_lanes = rule.lanes(logits.shape[1])
    block = _block(groups * group_lanes)
    programs = cdiv(count, block["TOKENS"])
    ids = logits.new_empty(count, rule.k, dtype=torch.int64)
    weights = logits.new_empty(count, rule.k, dtype=torch.float32)
    counts = ids.new_empty(programs, experts, dtype=torch.int32)
    free_counts = torch.empty_like(counts)
    probs = weights.new_empty(programs, experts)
    squares = weights.new_empty(programs)
    launch(
        _route,
        programs,
        logits.contiguous(),
        None if padding is None else padding.contiguous(),
        None if bias is None else bias.contiguous(),
        ids,
        weights,
        counts,
        free_counts,
        probs,
        squares,
        count,
        rule.scale,
        E=experts,
        K=rule.k,
        SCORE=rule.score,
        NORMALISE=rule.normalises,
        GROUPS=rule.num_groups,
        KEPT_GROUPS=rule.kept_groups,
        EXPERTS_PER_GROUP_SCORE=rule.experts_per_group_score,
        LOSSES=rule.losses,
        GROUP_LANES=groups,
        EXPERT_LANES=group_lanes,
        **block,
    )
    total = ids.new_empty(experts)
    if rule.losses:
        result = TopK(ids, weights, total, ids.new_empty(experts), weights.new_empty(experts), weights.new_empty(()))
    else:
        result = TopK.without_losses(ids, weights, total)
    parts = (counts, free_counts, probs, squares)
    sizes = {"E": experts, "LOSSES": rule.losses, "PARTS": 256, "EXPERTS": _SUMMED_EXPERTS, "maxnreg": ALL_REGISTERS}
    launch(_add_up, cdiv(experts, _SUMMED_EXPERTS), *parts, *result[2:], programs, **sizes)
    return result


def route_backward(logits: Tensor, ids: Tensor, gradients: TopKGradients, rule: TopKRule) -> Tensor:
    count, experts = logits.shape
    out = logits.new_empty(logits.shape)
    width = next_power_of_2(experts)
    block = _block(width)
    launch(
        _route_backward,
        cdiv(count, block["TOKENS"]),
        logits.contiguous(),
        ids,
        *(None if each is None else each.contiguous() for each in gradients),
        out,
        count,
        rule.scale,
        E=experts,
        K=rule.k,
        SCORE=rule.score,
        NORMALISE=rule.normalises,
        LANES=width,
        **block,
    )
    return out


def _block(width: int) -> dict[str, int]:
    warps, registers = (4, ALL_REGISTERS) if width <= _ELEMENTS else (16, 128)  # a block has 2¹⁶ registers in all
    return {"TOKENS": min(max(_ELEMENTS // width, 1), 64), "num_warps": warps, "maxnreg": registers}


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
def _in_best_groups(
    scores: tl.tensor,
    is_expert: tl.tensor,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    EXPERTS_PER_GROUP_SCORE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Which lanes are in the groups whose best scores have the largest sums. LANES: groups, padded."""
    TOKENS: tl.constexpr = scores.shape[0]
    SIZE: tl.constexpr = scores.shape[1] // LANES
    by_group = scores.reshape(TOKENS * LANES, SIZE)
    ranks = _rank_best(
        by_group, tl.broadcast_to(is_expert, scores.shape).reshape(TOKENS * LANES, SIZE), EXPERTS_PER_GROUP_SCORE
    )
    sums = tl.zeros([TOKENS * LANES], tl.float32)
    for rank in range(EXPERTS_PER_GROUP_SCORE):  # best first, so that groups with the same scores tie exactly
        sums += tl.sum(tl.where(ranks == rank, by_group, 0.0), 1)
    kept = _rank_best(sums.reshape(TOKENS, LANES), tl.arange(0, LANES)[None, :] < GROUPS, KEPT_GROUPS) >= 0
    return tl.broadcast_to(kept[:, :, None], TOKENS, LANES, SIZE).reshape(TOKENS, LANES * SIZE)


@triton.jit(do_not_specialize=["count"])
def _route(
    logits_in: tl.tensor,
    padding: "tl.tensor | None",
    bias: "tl.tensor | None",
    ids_out: tl.tensor,
    weights_out: tl.tensor,
    counts_out: tl.tensor,
    free_counts_out: tl.tensor,
    probs_out: tl.tensor,
    squares_out: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    EXPERTS_PER_GROUP_SCORE: tl.constexpr,
    LOSSES: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, GROUP_LANES * EXPERT_LANES)[None, :]
    tokens = program * TOKENS + tl.arange(0, TOKENS)[:, None]
    experts = lane // EXPERT_LANES * (E // GROUPS) + lane % EXPERT_LANES
    is_expert = (lane // EXPERT_LANES < GROUPS) & (lane % EXPERT_LANES < E // GROUPS)
    real = tokens < count
    if padding is not None:
        real &= tl.load(padding + tokens, real, other=1) == 0
    logits = tl.load(logits_in + tokens * E + experts, real & is_expert, other=0).to(tl.float32)

    probs, log_sum = _softmax(logits, is_expert)
    if SCORE == "softmax":
        scores = logits if NORMALISE else probs
    else:
        scores = _score(logits, SCORE)[0]
        probs = _shares(logits, is_expert, SCORE)[0]
    biased = logits if bias is None and KEPT_GROUPS == GROUPS else scores
    allowed = is_expert
    if bias is not None:
        biased += tl.load(bias + experts, is_expert, other=0)
    if KEPT_GROUPS < GROUPS:
        allowed &= _in_best_groups(biased, is_expert, GROUPS, KEPT_GROUPS, EXPERTS_PER_GROUP_SCORE, GROUP_LANES)
    ranks = _rank_best(biased, allowed, K)
    chosen = ranks >= 0
    weights = scores
    if NORMALISE:
        weights = _softmax(logits, chosen)[0] if SCORE == "softmax" else _shares(logits, chosen, SCORE)[0]
    tl.store(ids_out + tokens * K + ranks, tl.where(real, experts, -1), chosen & (tokens < count))
    tl.store(weights_out + tokens * K + ranks, tl.where(real, weights * scale, 0.0), chosen & (tokens < count))

    cells = program * E + experts
    tl.store(counts_out + cells, tl.sum((chosen & real).to(tl.int32), 0, keep_dims=True), is_expert)
    if LOSSES:
        if KEPT_GROUPS < GROUPS or bias is not None:
            chosen = _rank_best(logits, is_expert, K) >= 0
        tl.store(free_counts_out + cells, tl.sum((chosen & real).to(tl.int32), 0, keep_dims=True), is_expert)
        tl.store(probs_out + cells, tl.sum(tl.where(real, probs, 0.0), 0, keep_dims=True), is_expert)
        tl.store(squares_out + program, tl.sum(tl.where(real, log_sum * log_sum, 0.0)))


@triton.jit(do_not_specialize=["num_parts"])
def _add_up(
    counts: tl.tensor,
    free_counts: tl.tensor,
    probs: tl.tensor,
    squares: tl.tensor,
    counts_out: tl.tensor,
    free_counts_out: tl.tensor,
    probs_out: tl.tensor,
    squares_out: tl.tensor,
    num_parts: tl.tensor,
    E: tl.constexpr,
    LOSSES: tl.constexpr,
    PARTS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """The sums of `_route`'s parts, in a fixed order."""
    experts = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)
    count_sums = tl.zeros([PARTS, EXPERTS], tl.int32)
    free_count_sums = tl.zeros([PARTS, EXPERTS], tl.int32)
    prob_sums = tl.zeros([PARTS, EXPERTS], tl.float32)
    square_sums = tl.zeros([PARTS], tl.float32)
    for first in steps(0, num_parts, PARTS):
        parts = first + tl.arange(0, PARTS)
        cells = parts.to(tl.int64)[:, None] * E + experts[None, :]
        real = (parts < num_parts)[:, None] & (experts < E)[None, :]
        count_sums += tl.load(counts + cells, real, other=0)
        if LOSSES:
            free_count_sums += tl.load(free_counts + cells, real, other=0)
            prob_sums += tl.load(probs + cells, real, other=0)
            square_sums += tl.load(squares + parts, parts < num_parts, other=0)
    tl.store(counts_out + experts, tl.sum(count_sums, 0), experts < E)
    if LOSSES:
        tl.store(free_counts_out + experts, tl.sum(free_count_sums, 0), experts < E)
        tl.store(probs_out + experts, tl.sum(prob_sums, 0), experts < E)
        tl.store(squares_out, tl.sum(square_sums), tl.program_id(0) == 0)


@triton.jit(do_not_specialize=["count"])
def _route_backward(
    logits_in: tl.tensor,
    ids: tl.tensor,
    dweights: tl.tensor,
    dprob_sums: "tl.tensor | None",
    dsquare_sum: "tl.tensor | None",
    out: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALISE: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    experts = tl.arange(0, LANES)[None, :]
    real = tl.load(ids + tokens * K, tokens < count, other=-1) >= 0
    logits = tl.load(logits_in + tokens * E + experts, real & (experts < E), other=0).to(tl.float32)
    probs, log_sum = _softmax(logits, experts < E)

    chosen = tl.zeros([TOKENS, LANES], tl.int1)
    spread = tl.zeros([TOKENS, LANES], tl.float32)
    for slot in range(K):
        here = experts == tl.load(ids + tokens * K + slot, real, other=0).to(tl.int32)
        chosen |= here
        spread = tl.where(here, scale * tl.load(dweights + tokens * K + slot, real, other=0), spread)
    if dprob_sums is not None:
        dprobs = tl.load(dprob_sums + experts, experts < E, other=0)

    if SCORE == "softmax":
        weights = _softmax(logits, chosen)[0] if NORMALISE else probs
        dlogits = weights * (spread - tl.sum(weights * spread, 1, keep_dims=True))
        if dprob_sums is not None:
            dlogits += probs * (dprobs - tl.sum(probs * dprobs, 1, keep_dims=True))
    else:
        dlogits = _through_shares(logits, chosen, spread, SCORE) if NORMALISE else spread * _score(logits, SCORE)[1]
        if dprob_sums is not None:
            dlogits += _through_shares(logits, experts < E, dprobs, SCORE)
    if dsquare_sum is not None:
        dlogits += probs * (2 * tl.load(dsquare_sum) * log_sum)
    tl.store(out + tokens * E + experts, rounded(tl.where(real, dlogits, 0.0), out), (tokens < count) & (experts < E))


def add_to_totals(
    count_totals: Tensor,
    loss_totals: Tensor,
    load: Tensor | None,
    counts: Tensor,
    num_tokens: int | Tensor,
    k: int,
    losses: list[Tensor],
) -> None:
    on_device = isinstance(num_tokens, Tensor)
    launch(
        _add_to_totals,
        1,
        count_totals,
        loss_totals,
        load,
        counts.contiguous(),
        num_tokens,
        tuple(losses) or None,
        counts.numel(),
        K=k,
        LOSSES=len(losses),
        TOKENS_ON_DEVICE=on_device,
        BLOCK=256,  # no fewer than there are threads, or two would read and write one element
    )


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
    K: tl.constexpr,
    LOSSES: tl.constexpr,
    TOKENS_ON_DEVICE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lanes = tl.arange(0, BLOCK)
    for first in steps(0, num_experts, BLOCK):
        experts = first + lanes
        amounts = tl.load(counts + experts, experts < num_experts, other=0)
        _add(count_totals + experts, amounts, experts < num_experts)
        if load is not None:
            _add(load + experts, amounts, experts < num_experts)

    tokens = tl.load(num_tokens) if TOKENS_ON_DEVICE else tl.cast(num_tokens, tl.int64)
    _add(count_totals + num_experts + lanes, tl.where(lanes == 0, tokens * K, tokens > 0), lanes <= (LOSSES > 0))
    for index in tl.static_range(LOSSES):
        _add(loss_totals + lanes, tl.load(losses[index]), lanes == index)
