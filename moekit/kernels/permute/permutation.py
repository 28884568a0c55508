"""Move tokens into rows sorted by group, and sum the rows back into tokens.

A token has k slots, and each slot names a group (an expert, or a rank) or holds -1. Every slot that
names a group becomes one row. For example, with two groups:

    groups       [[1, 0], [1, -1]]
    row_to_slot  [1, 0, 2, 3]        flat slots, by group and then by token; unused slots come last
    slot_to_row  [[1, 0], [2, -1]]
    group_ends   [1, 3]

Only `group_rows` waits for the device, and nothing adds floats atomically. permutation_triton.py has the kernels.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moekit import torch_internals
from moekit.kernels import backends, eager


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


def sort_slots(groups: Tensor, num_groups: int, backend: str, num_rows: int | None = None) -> Permutation:
    """`groups` [T, k] -> a `Permutation` with a row for every slot, or with `num_rows` rows.

    A caller who gives `num_rows` has the ids and that number from a user, so both are then checked.
    """
    sort = _sort if eager.is_plain(groups) else _sort_op
    checks = num_rows is not None
    return Permutation(*sort(groups, num_groups, groups.numel() if num_rows is None else num_rows, checks, backend))


def join_permutations(parts: list[Permutation]) -> tuple[Permutation, Tensor]:
    """The permutation of all the `parts`' tokens, and its row [R] for each of theirs, one part after another."""
    row_counts = [len(each.row_to_slot) for each in parts]
    # A run is a part's rows for one group. Its unused rows count as one more group.
    ends = torch.stack([F.pad(each.group_ends, (0, 1), value=len(each.row_to_slot)) for each in parts])
    sizes = F.pad(ends, (1, 0)).diff()
    old_ends = sizes.flatten().cumsum(0)
    new_ends = sizes.T.flatten().cumsum(0).view(-1, len(parts)).T
    rows = torch.arange(sum(row_counts), device=ends.device)
    new_rows = rows + (new_ends.flatten() - old_ends)[torch.searchsorted(old_ends, rows, right=True)]

    first_slots = accumulate((each.slot_to_row.numel() for each in parts), initial=0)
    slots = torch.cat([each.row_to_slot + first for each, first in zip(parts, first_slots, strict=False)])
    by_part = zip(parts, new_rows.int().split(row_counts), strict=True)
    slot_to_row = torch.cat([F.pad(own, (0, 1), value=-1)[each.slot_to_row] for each, own in by_part])
    row_to_slot = torch.empty_like(slots).index_copy_(0, new_rows, slots)
    return Permutation(row_to_slot, slot_to_row, new_ends[-1, :-1].int()), new_rows


def sort_in_torch(groups: Tensor, num_groups: int, num_rows: int) -> Permutation:
    """Sort the slots of `groups` [T, k] into `num_rows` rows: at least as many as are used, and at most T·k."""
    flat = groups.flatten().int()
    unused = flat < 0
    ordered, slots = flat.masked_fill(unused, num_groups).sort(stable=True)
    rows = torch.arange(max(len(flat), num_groups), device=groups.device, dtype=torch.int32)
    slot_to_row = torch.empty_like(flat).scatter_(0, slots, rows).masked_fill_(unused, -1)
    group_ends = torch.searchsorted(ordered, rows[:num_groups], right=True, out_int32=True)
    return Permutation(slots[:num_rows].int(), slot_to_row.view(groups.shape), group_ends)


def sort_in_numpy(groups: Tensor, num_groups: int, num_rows: int) -> Permutation:
    """For CPU tensors. NumPy sorts short keys in linear time, and its calls cost a fraction of torch's."""
    flat = groups.numpy().reshape(-1)
    keys = flat.astype(np.min_scalar_type(num_groups))  # unsigned, so that -1 sorts last
    order = keys.argsort(kind="stable")
    group_ends = np.bincount(flat + 1, minlength=num_groups + 1)[1:].cumsum(dtype=np.int32)
    used = int(group_ends[-1])
    slot_to_row = np.full(len(flat), -1, dtype=np.int32)
    slot_to_row[order[:used]] = np.arange(used, dtype=np.int32)
    fields = (order[:num_rows].astype(np.int32), slot_to_row.reshape(groups.shape), group_ends)
    return Permutation(*map(torch.from_numpy, fields))


def check_ids(expert_ids: Tensor, num_experts: int, num_rows: int | None = None) -> None:
    """What a sort trusts: that every id is in range, and that those in use fit in `num_rows`."""
    if not expert_ids.numel():
        return
    low, high = expert_ids.aminmax()
    rule = f"expert_ids must be -1 or between 0 and {num_experts - 1}"
    if not expert_ids.is_cpu:  # reading the answer would wait for the device
        torch_internals.assert_async((low >= -1) & (high < num_experts), rule)
    elif int(low) < -1 or int(high) >= num_experts:
        raise ValueError(f"{rule}, but one is {int(low if low < -1 else high)}.")
    if num_rows is not None and num_rows < expert_ids.numel():
        fits = (expert_ids >= 0).sum() <= num_rows
        torch_internals.assert_async(fits, "num_routes is less than the number of ids in use")


def count_slots(groups: Tensor, num_groups: int) -> Tensor:
    """[num_groups] int64: how many slots name each group. (`bincount` would make a GPU wait.)"""
    flat = groups.flatten()
    if flat.is_cpu and eager.is_plain(flat):
        counts = np.bincount(flat.numpy() + 1, minlength=num_groups + 1)[1:]
        return torch.from_numpy(counts).clone()  # inductor wants an op's results aligned
    return flat.new_zeros(num_groups).scatter_add_(0, flat.clamp(min=0), (flat >= 0).long())


def sum_rows_in_torch(rows: Tensor, slot_to_row: Tensor) -> Tensor:
    """[R, H] -> [T, H]: each token's rows, added in slot order in at least fp32."""
    # Unused slots read an appended row of zeros, and never an unused row, which may hold anything.
    index = slot_to_row.masked_fill(slot_to_row < 0, len(rows))
    return F.embedding_bag(index, F.pad(rows.detach(), (0, 0, 0, 1)), mode="sum")


def sum_rows_in_numpy(rows: Tensor, slot_to_row: Tensor) -> Tensor:
    """Leaves the unused slots out, and so needs no copy of `rows` with zeros for them to read."""
    flat = slot_to_row.numpy().reshape(-1)
    used = (flat >= 0).nonzero()[0]
    starts = used.searchsorted(np.arange(0, len(flat), slot_to_row.shape[1])).astype(flat.dtype)  # of each token's
    return torch.embedding_bag(rows.detach(), torch.from_numpy(flat[used]), torch.from_numpy(starts))[0]


# The ops


class SortingCase(NamedTuple):
    ids_dtype: torch.dtype


class RowsCase(NamedTuple):
    dtype: torch.dtype
    width: int
    k: int


_SORTING = backends.TritonChoice("permute.permutation_triton", SortingCase)
_ROWS = backends.TritonChoice("permute.permutation_triton", RowsCase)


def _sort(groups: Tensor, num_groups: int, num_rows: int, checks: bool, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    kernels = _SORTING[backend, groups.device, groups.dtype]
    if checks and (groups.is_cpu or not kernels):  # Triton's sort checks them on the way
        check_ids(groups, num_groups, num_rows)
    if kernels:
        return tuple(kernels.sort_slots(groups, num_groups, num_rows))
    sort = sort_in_numpy if backends.is_on_host(backend, groups.device) else sort_in_torch
    row_to_slot, slot_to_row, group_ends = sort(groups, num_groups, num_rows)
    return row_to_slot, slot_to_row, group_ends


_sort_op = torch.library.custom_op("moekit::sort_slots", _sort, mutates_args=())


@_sort_op.register_fake
def _sorted_shapes(groups: Tensor, num_groups: int, num_rows: int, checks: bool, backend: str) -> tuple[Tensor, ...]:
    return tuple(groups.new_empty(shape, dtype=torch.int32) for shape in (num_rows, groups.shape, num_groups))


def _permute(tokens: Tensor, row_to_token: Tensor, slot_to_row: Tensor, backend: str) -> Tensor:
    """Tokens [T, H] -> rows [R, H]."""
    if kernels := _ROWS[backend, tokens.device, tokens.dtype, tokens.shape[1], slot_to_row.shape[1]]:
        return kernels.gather_rows(tokens, row_to_token)
    return tokens.index_select(0, row_to_token)


def _unpermute(rows: Tensor, row_to_token: Tensor, slot_to_row: Tensor, backend: str) -> Tensor:
    """Rows [R, H] -> their sum for each token [T, H]."""
    if kernels := _ROWS[backend, rows.device, rows.dtype, rows.shape[1], slot_to_row.shape[1]]:
        return kernels.sum_rows(rows, slot_to_row)
    return (sum_rows_in_numpy if backends.is_on_host(backend, rows.device) else sum_rows_in_torch)(rows, slot_to_row)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, row_to_token, slot_to_row, ctx.backend = inputs
    ctx.save_for_backward(row_to_token, slot_to_row)


# Each of the two is the other's gradient.
permute: eager.DifferentiableOp = eager.DifferentiableOp(
    "moekit::permute",
    _permute,
    fake=lambda tokens, row_to_token, *_: tokens.new_empty(row_to_token.shape[0], tokens.shape[1]),
    save=_save,
    backward=lambda ctx, grad: (unpermute(grad, *ctx.saved_tensors, ctx.backend), None, None, None),
    schema="(Tensor tokens, Tensor row_to_token, Tensor slot_to_row, str backend) -> Tensor",
)
unpermute: eager.DifferentiableOp = eager.DifferentiableOp(
    "moekit::unpermute",
    _unpermute,
    fake=lambda rows, _, slot_to_row, __: rows.new_empty(slot_to_row.shape[0], rows.shape[1]),
    save=_save,
    backward=lambda ctx, grad: (permute(grad, *ctx.saved_tensors, ctx.backend), None, None, None),
    schema="(Tensor rows, Tensor row_to_token, Tensor slot_to_row, str backend) -> Tensor",
)
