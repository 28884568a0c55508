"""`moe_ep_invariant_combine`: a token's rows are added in one fixed tree over their groups, in at least fp32.

The groups, which are experts or ranks, are halved for as long as their number is even. What remains is a leaf, whose
rows are added one after the other, by group and then by slot. With six groups on each side:

    (((0 + 1) + 2) + ((3 + 4) + 5)) + (((6 + 7) + 8) + ((9 + 10) + 11))

A half, a quarter or an eighth of the groups is a subtree. So if 2, 4 or 8 ranks each add up their own experts' rows,
and those sums are added in the tree over the ranks, the additions are the same. A group that a token lacks stands for
+0.0, which changes no sum, and a sum that is zero is always +0.0.

Two leaves meet at the level of the highest bit in which their numbers differ. permutation_triton.py has the kernel.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels import backends, eager
from moekit.kernels.dtypes import working_dtype

_BLOCK_ELEMENTS = 2**20  # of rows, which then stay in a core's cache


class TreeCase(NamedTuple):
    dtype: torch.dtype
    sum_dtype: torch.dtype
    width: int
    k: int
    num_groups: int


_TRITON = backends.TritonChoice("permute.permutation_triton", TreeCase)


def count_leaves(num_groups: int) -> int:
    """The largest power of two that divides `num_groups`."""
    return num_groups & -num_groups


@eager.uncompiled
def sum_tree(rows: Tensor, slot_to_row: Tensor, group_ends: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    """Rows [R, H] in the order of a `Permutation` -> each token's sum [T, H], rounded to `dtype`, with no gradient."""
    sizes = rows.shape[1], slot_to_row.shape[1], len(group_ends)
    if kernels := _TRITON[backend, rows.device, rows.dtype, dtype, *sizes]:
        form = kernels.sum_tree
    else:
        form = sum_tree_in_numpy if backends.is_on_host(backend, rows.device) else sum_tree_in_torch
    return form(rows.detach(), slot_to_row, group_ends, dtype)


def by_leaf(slot_to_row: Tensor, group_ends: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's rows [T, k] from left to right, and their leaves. Unused slots come first, in leaf 0."""
    ordered = slot_to_row.sort(dim=1).values.contiguous()
    leaf_size = len(group_ends) // count_leaves(len(group_ends))
    leaf_ends = group_ends[leaf_size - 1 :: leaf_size].contiguous()
    return ordered, torch.searchsorted(leaf_ends, ordered, right=True, out_int32=True)


def sum_tree_in_torch(rows: Tensor, slot_to_row: Tensor, group_ends: Tensor, dtype: torch.dtype) -> Tensor:
    """From left to right. At each level, the sum of a left subtree waits for that of its right sibling."""
    ordered, leaves = by_leaf(slot_to_row, group_ends)
    num_leaves = count_leaves(len(group_ends))
    apart = leaves ^ F.pad(leaves[:, 1:], (0, 1), value=num_leaves)  # from the next row's leaf, or from past the root
    rows = F.pad(rows, (0, 0, 0, 1))  # -1 reads these zeros
    total = rows.new_zeros(len(ordered), rows.shape[1], dtype=working_dtype(rows.dtype))
    waiting = [total] * (num_leaves.bit_length() - 1)
    for slot in range(ordered.shape[1]):
        total = total + rows[ordered[:, slot]]
        for level, left in enumerate(waiting):
            above = apart[:, slot, None] >> level
            total = torch.where(above > 1, left + total, total)
            waiting[level] = torch.where(above == 1, total, left).masked_fill(above > 1, 0)
            total = total.masked_fill(above == 1, 0)
    return total.to(dtype)


def sum_tree_in_numpy(rows: Tensor, slot_to_row: Tensor, group_ends: Tensor, dtype: torch.dtype) -> Tensor:
    """For CPU tensors. It leaves the unused slots out, and takes the tokens in blocks."""
    ordered, leaves = (each.numpy() for each in by_leaf(slot_to_row, group_ends))
    rows = rows.to(working_dtype(rows.dtype))
    out = rows.new_empty(len(ordered), rows.shape[1], dtype=dtype)
    step = max(_BLOCK_ELEMENTS * len(ordered) // max(rows.numel(), 1), 1)
    for start in range(0, len(ordered), step):
        block = slice(start, start + step)
        out[block] = _sum_in_rounds(rows, ordered[block], leaves[block])
    return out


def _sum_in_rounds(rows: Tensor, ordered: np.ndarray, leaves: np.ndarray) -> Tensor:
    """Each round adds all siblings: neighbours that meet lower in the tree than either meets its other neighbour."""
    used = ordered >= 0
    tokens = used.nonzero()[0]
    index = ordered[used].astype(np.int64)
    leaves = leaves[used]
    apart = np.full(len(index) + 1, np.inf)  # each row from the one before it, or infinite between two tokens
    apart[1:-1] = np.where(tokens[1:] == tokens[:-1], leaves[1:] ^ leaves[:-1], np.inf)
    while (tokens[2:] == tokens[:-2]).any():  # until no token has more than two
        stays = np.ones(len(apart), dtype=bool)
        stays[1:-1] = (apart[1:-1] >= apart[:-2]) | (apart[1:-1] > apart[2:])
        starts = stays[:-1].nonzero()[0]
        rows = torch.embedding_bag(rows, torch.from_numpy(index), torch.from_numpy(starts))[0]
        index = np.arange(len(starts))
        tokens = tokens[starts]
        apart = apart[stays]
    starts = tokens.searchsorted(np.arange(len(ordered)))
    return torch.embedding_bag(rows, torch.from_numpy(index), torch.from_numpy(starts))[0]
