"""A stable counting sort of the slots by group. Its twin is `permutation.sort_slots`.

Each block of slots counts its members of every group. A running sum over [group, block] then says where each
block's share of each group ends, and the slots count back from there.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.permutation import Permutation
from moekit.kernels.triton.portable import launch

_BLOCK = 128


def sort_slots(groups: Tensor, num_groups: int, num_rows: int) -> Permutation:
    groups = groups.contiguous()
    blocks = max(triton.cdiv(groups.numel(), _BLOCK), 1)
    counts = groups.new_zeros((num_groups + 1) * blocks, dtype=torch.int32)  # the last group is the unused slots
    launch(_count, blocks, groups, counts, groups.numel(), num_groups, BLOCK=_BLOCK)
    ends = counts.cumsum(0, dtype=torch.int32)
    row_to_slot = ends.new_empty(num_rows)
    slot_to_row = ends.new_empty(groups.shape)
    launch(_place, blocks, groups, ends, row_to_slot, slot_to_row, groups.numel(), num_groups, num_rows, BLOCK=_BLOCK)
    group_ends = ends.view(-1, blocks)[:-1, -1].clone(memory_format=torch.contiguous_format)
    return Permutation(row_to_slot, slot_to_row, group_ends)


@triton.jit
def _read_block(
    groups: tl.tensor, num_slots: tl.tensor, num_groups: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This block's slots, their groups, their cells in [group, block], and which pairs of them share a group."""
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    group = tl.load(groups + slots, slots < num_slots, other=-1)
    group = tl.where((group >= 0) & (group < num_groups), group, num_groups).to(tl.int32)
    cells = group.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    return slots, group, cells, (group[:, None] == group[None, :]) & (slots < num_slots)[None, :]


@triton.jit(do_not_specialize=["num_slots", "num_groups"])
def _count(
    groups: tl.tensor, counts: tl.tensor, num_slots: tl.tensor, num_groups: tl.tensor, BLOCK: tl.constexpr
) -> None:
    _, _, cells, together = _read_block(groups, num_slots, num_groups, BLOCK)
    tl.store(counts + cells, tl.sum(together.to(tl.int32), 1))  # slots that share a cell store the same number


@triton.jit(do_not_specialize=["num_slots", "num_groups", "num_rows"])
def _place(
    groups: tl.tensor,
    ends: tl.tensor,
    row_to_slot: tl.tensor,
    slot_to_row: tl.tensor,
    num_slots: tl.tensor,
    num_groups: tl.tensor,
    num_rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    slots, group, cells, together = _read_block(groups, num_slots, num_groups, BLOCK)
    rows = tl.load(ends + cells) - tl.sum((together & (slots[None, :] >= slots[:, None])).to(tl.int32), 1)
    tl.store(row_to_slot + rows, slots, (slots < num_slots) & (rows < num_rows))
    tl.store(slot_to_row + slots, tl.where(group < num_groups, rows, -1), slots < num_slots)
