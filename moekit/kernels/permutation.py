"""Move tokens into rows sorted by group, and sum the rows back into tokens.

A token has k slots, and each slot names a group (an expert, or a rank) or holds -1. Every slot that
names a group becomes one row. For example, with two groups:

    groups       [[1, 0], [1, -1]]
    row_to_slot  [1, 0, 2, 3]        flat slots, by group and then by token; unused slots come last
    slot_to_row  [[1, 0], [2, -1]]
    group_ends   [1, 3]

Only `group_rows` waits for the device, and nothing adds floats atomically.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.eager import is_plain


class Permutation(NamedTuple):
    """All int32."""

    row_to_slot: Tensor  # [R]. Rows from group_ends[-1] on are unused
    slot_to_row: Tensor  # [T, k], with -1 for an unused slot
    group_ends: Tensor  # [G], running totals

    def row_to_token(self, num_rows: int | None = None) -> Tensor:
        """[R], or the first `num_rows`."""
        slots = self.row_to_slot if num_rows is None else self.row_to_slot[:num_rows]
        return slots.div(self.slot_to_row.shape[1], rounding_mode="trunc")

    def group_sizes(self) -> Tensor:
        return self.group_ends.diff(prepend=self.group_ends.new_zeros(1))

    def group_rows(self) -> list[slice]:
        return [slice(start, end) for start, end in pairwise([0, *self.group_ends.tolist()])]


def sort_slots(groups: Tensor, num_groups: int, num_rows: int) -> Permutation:
    """Sort the slots of `groups` [T, k] into `num_rows` rows: at least as many as are used, and at most T·k."""
    flat = groups.flatten().int()
    unused = flat < 0
    ordered, slots = flat.masked_fill(unused, num_groups).sort(stable=True)
    rows = torch.arange(max(len(flat), num_groups), device=groups.device, dtype=torch.int32)
    slot_to_row = torch.empty_like(flat).scatter_(0, slots, rows).masked_fill_(unused, -1)
    group_ends = torch.searchsorted(ordered, rows[:num_groups], right=True, out_int32=True)
    return Permutation(slots[:num_rows].int(), slot_to_row.view(groups.shape), group_ends)


def check_ids(expert_ids: Tensor, num_experts: int, num_rows: int | None = None) -> None:
    """What `sort_slots` trusts: that every id is in range, and that those in use fit in `num_rows`."""
    if not expert_ids.numel():
        return
    low, high = expert_ids.aminmax()
    rule = f"expert_ids must be -1 or between 0 and {num_experts - 1}"
    if not expert_ids.is_cpu:
        torch._assert_async((low >= -1) & (high < num_experts), rule)  # reading the answer would wait for the device
    elif int(low) < -1 or int(high) >= num_experts:
        raise ValueError(f"{rule}, but one is {int(low if low < -1 else high)}.")
    if num_rows is not None and num_rows < expert_ids.numel():
        torch._assert_async((expert_ids >= 0).sum() <= num_rows, "num_routes is less than the number of ids in use")


def count_slots(groups: Tensor, num_groups: int) -> Tensor:
    """[num_groups] int64: how many slots name each group. (`bincount` would make a GPU wait.)"""
    flat = groups.flatten()
    if flat.is_cpu and is_plain(flat):
        return (flat + 1).bincount(minlength=num_groups + 1)[1:].clone()  # inductor wants an op's results aligned
    return flat.new_zeros(num_groups).scatter_add_(0, flat.clamp(min=0), (flat >= 0).long())


def gather_rows(tokens: Tensor, row_to_token: Tensor) -> Tensor:
    """[T, H] -> [R, H]."""
    return tokens.index_select(0, row_to_token)


def sum_rows(rows: Tensor, slot_to_row: Tensor) -> Tensor:
    """[R, H] -> [T, H]: each token's rows, added in slot order in at least fp32."""
    # Unused slots read an appended row of zeros, and never an unused row, which may hold anything.
    index = slot_to_row.masked_fill(slot_to_row < 0, len(rows))
    return F.embedding_bag(index, F.pad(rows.detach(), (0, 0, 0, 1)), mode="sum")
