"""Adding one call to a router's running totals, in one launch. The twin is in ../totals.py."""

import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.triton.portable import launch, steps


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
