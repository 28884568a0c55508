"""The kernel of tree.py, whose twin is `sum_tree_in_torch`. The sums that wait for a sibling are kept in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.launch import cdiv, launch, next_power_of_2, rounded
from moekit.kernels.permute.tree import by_leaf, count_leaves

_ELEMENTS = 1024  # per program: eight for a thread, at each level
_MOST_COLUMNS = 512


def sum_tree(rows: Tensor, slot_to_row: Tensor, group_ends: Tensor, dtype: torch.dtype) -> Tensor:
    count, k = slot_to_row.shape
    width = rows.shape[1]
    out = rows.new_empty(count, width, dtype=dtype)
    columns = min(next_power_of_2(width), _MOST_COLUMNS)
    height = min(_ELEMENTS // columns, 128)
    programs = cdiv(count, height) * cdiv(width, columns)
    levels = count_leaves(len(group_ends)).bit_length() - 1
    sources = rows.contiguous(), *by_leaf(slot_to_row, group_ends)
    launch(_sum_tree, programs, out, *sources, count, width, K=k, LEVELS=levels, TOKENS=height, COLUMNS=columns)
    return out


@triton.jit(do_not_specialize=["count"])
def _sum_tree(
    out: tl.tensor,
    source: tl.tensor,
    ordered: tl.tensor,
    leaves: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    K: tl.constexpr,
    LEVELS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, COLUMNS)
    tokens = (tl.program_id(0) // blocks).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = tokens < count
    total = tl.zeros([TOKENS, COLUMNS], tl.float32)
    waiting = (total,) * LEVELS
    for slot in range(K):
        slots = tokens * K + slot
        rows = tl.load(ordered + slots, real, other=-1).to(tl.int64)
        total += tl.load(source + rows * width + columns, (rows >= 0) & (columns < width), other=0).to(tl.float32)
        next_leaves = tl.load(leaves + slots + 1, real & (slot < K - 1), other=1 << LEVELS)
        apart = tl.load(leaves + slots, real, other=0) ^ next_leaves
        still_waiting = waiting[:0]
        for level in tl.static_range(LEVELS):
            above = apart >> level
            total = tl.where(above > 1, waiting[level] + total, total)
            still_waiting += (tl.where(above > 1, 0.0, tl.where(above == 1, total, waiting[level])),)
        waiting = still_waiting
        total = tl.where((apart > 0) & (slot < K - 1), 0.0, total)
    tl.store(out + tokens * width + columns, rounded(total, out), real & (columns < width))
