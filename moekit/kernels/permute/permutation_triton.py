"""The kernels of permutation.py and tree.py: a stable counting sort of the slots by group, and a sum that also gathers.

In the sort, each block of slots counts its members of every group. A running sum over [group, block] then says where
each block's share of each group ends, and the slots count back from there.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.launch import WITH_ASSERTS, cdiv, constants, launch, next_power_of_2, require, rounded, steps
from moekit.kernels.permute.permutation import Permutation
from moekit.kernels.permute.tree import by_leaf, count_leaves

_BLOCK = tl.constexpr(128)  # slots per program of the sort
_ELEMENTS = 2048  # per program of the sum
_TREE_ELEMENTS = 1024  # eight for a thread, at each level
_MOST_COLUMNS = 512


def sort_slots(groups: Tensor, num_groups: int, num_rows: int) -> Permutation:
    """Also makes `check_ids`' two checks, on the device."""
    groups = groups.contiguous()
    num_slots = groups.numel()
    blocks = max(cdiv(num_slots, _BLOCK.value), 1)
    counts = groups.new_empty((num_groups + 1) * blocks, dtype=torch.int32)  # the last group is the unused slots
    launch(_count, blocks, groups, counts, num_slots, num_groups)
    ends = counts.cumsum(0, dtype=torch.int32)
    result = Permutation(ends.new_empty(num_rows), ends.new_empty(groups.shape), ends.new_empty(num_groups))
    launch(_place, blocks, groups, ends, result, num_slots, num_groups, num_rows, **WITH_ASSERTS)
    return result


@triton.jit
def _read_block(groups: tl.tensor, num_slots: tl.tensor, num_groups: tl.tensor) -> tuple[tl.tensor, ...]:
    """This block's slots, what they hold, and their groups. Lanes past the last slot are in group -1."""
    slots = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    held = tl.load(groups + slots, slots < num_slots, other=-1)
    group = tl.where((held >= 0) & (held < num_groups), held, num_groups).to(tl.int32)
    return slots, held, tl.where(slots < num_slots, group, -1)


@triton.jit(do_not_specialize=["num_slots", "num_groups"])
def _count(groups: tl.tensor, counts: tl.tensor, num_slots: tl.tensor, num_groups: tl.tensor) -> None:
    _, _, group = _read_block(groups, num_slots, num_groups)
    for first in steps(0, num_groups + 1, _BLOCK):
        counted = first + tl.arange(0, _BLOCK)
        members = tl.sum((counted[:, None] == group[None, :]).to(tl.int32), 1)
        tl.store(counts + counted.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), members, counted <= num_groups)


@triton.jit(do_not_specialize=["num_slots", "num_groups", "num_rows"])
def _place(
    groups: tl.tensor,
    ends: tl.tensor,
    out: Permutation,
    num_slots: tl.tensor,
    num_groups: tl.tensor,
    num_rows: tl.tensor,
) -> None:
    slots, held, group = _read_block(groups, num_slots, num_groups)
    require((held >= -1) & (held < num_groups), "expert_ids must be -1 or the id of an expert")
    blocks = tl.num_programs(0)
    from_here_on = tl.sum(((group[:, None] == group[None, :]) & (slots[None, :] >= slots[:, None])).to(tl.int32), 1)
    rows = tl.load(ends + group.to(tl.int64) * blocks + tl.program_id(0), group >= 0, other=0) - from_here_on
    require((group == num_groups) | (rows < num_rows), "num_routes is less than the number of ids in use")
    tl.store(out.row_to_slot + rows, slots, (slots < num_slots) & (rows < num_rows))
    tl.store(out.slot_to_row + slots, tl.where(group < num_groups, rows, -1), slots < num_slots)

    if tl.program_id(0) == blocks - 1:
        for first in steps(0, num_groups, _BLOCK):
            ended = first + tl.arange(0, _BLOCK)
            totals = tl.load(ends + ended.to(tl.int64) * blocks + tl.program_id(0), ended < num_groups, other=0)
            tl.store(out.group_ends + ended, totals, ended < num_groups)


def gather_rows(tokens: Tensor, row_to_token: Tensor) -> Tensor:
    return sum_rows(tokens, row_to_token.unsqueeze(1))


def sum_rows(rows: Tensor, slot_to_row: Tensor) -> Tensor:
    return _sum(rows, slot_to_row.contiguous(), None, 0, rows.dtype)


def sum_tree(rows: Tensor, slot_to_row: Tensor, group_ends: Tensor, dtype: torch.dtype) -> Tensor:
    levels = count_leaves(len(group_ends)).bit_length() - 1
    return _sum(rows, *by_leaf(slot_to_row, group_ends), levels, dtype)


def _sum(rows: Tensor, slot_to_row: Tensor, leaves: Tensor | None, levels: int, dtype: torch.dtype) -> Tensor:
    count, k = slot_to_row.shape
    width = rows.shape[1]
    out = rows.new_empty(count, width, dtype=dtype)
    columns = min(next_power_of_2(width), _MOST_COLUMNS)
    height = min((_TREE_ELEMENTS if levels else _ELEMENTS) // columns, 128)
    programs = cdiv(count, height) * cdiv(width, columns)
    sizes = constants(k=k, levels=levels, tokens=height, columns=columns)
    launch(_sum_rows, programs, out, rows.contiguous(), slot_to_row, leaves, count, width, sizes)
    return out


@triton.jit(do_not_specialize=["count"])
def _sum_rows(
    out: tl.tensor,
    source: tl.tensor,
    slot_to_row: tl.tensor,
    leaves: "tl.tensor | None",
    count: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
) -> None:
    """From left to right. In a tree, the sums that wait for a sibling are kept in registers."""
    blocks = tl.cdiv(width, C.columns)
    tokens = (tl.program_id(0) // blocks).to(tl.int64) * C.tokens + tl.arange(0, C.tokens)[:, None]
    columns = tl.program_id(0) % blocks * C.columns + tl.arange(0, C.columns)[None, :]
    real = tokens < count
    total = tl.zeros([C.tokens, C.columns], tl.float32)
    waiting = (total,) * C.levels
    for slot in range(C.k):
        rows = tl.load(slot_to_row + tokens * C.k + slot, real, other=-1).to(tl.int64)
        total += tl.load(source + rows * width + columns, (rows >= 0) & (columns < width), other=0).to(tl.float32)
        if C.levels > 0:
            leaf = leaves + (tokens * C.k + slot)
            apart = tl.load(leaf + 1, real & (slot < C.k - 1), other=1 << C.levels) ^ tl.load(leaf, real, other=0)
            still_waiting = waiting[:0]
            for level in tl.static_range(C.levels):
                above = apart >> level
                total = tl.where(above > 1, waiting[level] + total, total)
                still_waiting += (tl.where(above > 1, 0.0, tl.where(above == 1, total, waiting[level])),)
            waiting = still_waiting
            total = tl.where((apart > 0) & (slot < C.k - 1), 0.0, total)
    tl.store(out + tokens * width + columns, rounded(total, out), real & (columns < width))
