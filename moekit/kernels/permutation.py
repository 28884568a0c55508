"""Move tokens into rows sorted by group, and sum the rows back into tokens.

A token has k slots, and each slot names a group (an expert, or a rank) or holds -1. Every slot that
names a group becomes one row. For example, with two groups:

    groups       [[1, 0], [1, -1]]
    row_to_slot  [1, 0, 2, 3]        flat slots, by group and then by token; unused slots come last
    group_ends   [1, 3]
    slot_to_row  [[1, 0], [2, -1]]

Nothing here waits for the device or adds floats atomically.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Permutation(NamedTuple):
    row_to_slot: Tensor  # [R] int64. Rows from group_ends[-1] on are unused
    group_ends: Tensor  # [G] int32, running totals
    num_tokens: int
    num_slots: int  # k

    def row_to_token(self) -> Tensor:
        return self.row_to_slot // self.num_slots

    def slot_to_row(self) -> Tensor:
        """[T, k], with -1 for an unused slot."""
        rows = torch.arange(len(self.row_to_slot), device=self.row_to_slot.device)
        slots = rows.new_full((self.num_tokens * self.num_slots,), -1)
        slots.scatter_(0, self.row_to_slot, rows.masked_fill(rows >= self.group_ends[-1], -1))
        return slots.view(self.num_tokens, self.num_slots)

    def group_sizes(self) -> Tensor:
        return self.group_ends.diff(prepend=self.group_ends.new_zeros(1))

    def truncated(self, num_rows: int) -> "Permutation":
        """Without the rows from `num_rows` on, which the caller knows to be unused."""
        if num_rows == len(self.row_to_slot):
            return self
        return self._replace(row_to_slot=self.row_to_slot[:num_rows].clone())


def sort_slots(groups: Tensor, num_groups: int) -> Permutation:
    """Sort the slots of `groups` [T, k], which holds numbers in [0, num_groups) and -1."""
    flat = groups.flatten().int()
    ordered, row_to_slot = flat.masked_fill(flat < 0, num_groups).sort(stable=True)
    each_group = torch.arange(num_groups, device=groups.device, dtype=torch.int32)
    group_ends = torch.searchsorted(ordered, each_group, right=True, out_int32=True)
    return Permutation(row_to_slot, group_ends, *groups.shape)


def count_slots(groups: Tensor, num_groups: int) -> Tensor:
    """[num_groups] int64: how many slots name each group. (`bincount` would wait for the device.)"""
    bins = groups.flatten() + 1  # bin 0 takes the unused slots
    return bins.new_zeros(num_groups + 1).scatter_add_(0, bins, torch.ones_like(bins))[1:]


def sum_rows(rows: Tensor, slot_to_row: Tensor) -> Tensor:
    """[R, H] -> [T, H]: each token's rows, added in slot order in at least fp32."""
    # Unused slots read an appended row of zeros, and never an unused row, which may hold anything.
    index = slot_to_row.masked_fill(slot_to_row < 0, len(rows))
    return F.embedding_bag(index, F.pad(rows.detach(), (0, 0, 0, 1)), mode="sum")


class Permute(torch.autograd.Function):
    """Tokens [T, H] -> rows [R, H]. Its gradient is `Unpermute`."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, row_to_token: Tensor, slot_to_row: Tensor) -> Tensor:
        ctx.save_for_backward(row_to_token, slot_to_row)
        return tokens.index_select(0, row_to_token)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Unpermute.apply(grad, *ctx.saved_tensors), None, None


class Unpermute(torch.autograd.Function):
    """Rows [R, H] -> their sum for each token [T, H]. Its gradient is `Permute`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_to_token: Tensor, slot_to_row: Tensor) -> Tensor:
        ctx.save_for_backward(row_to_token, slot_to_row)
        return sum_rows(rows, slot_to_row)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Permute.apply(grad, *ctx.saved_tensors), None, None
