"""Cutting the sorted rows into blocks that stay in a core's cache, and sharing them among the cores.

oneDNN compiles a GEMM for each new number of rows, and remembers about a thousand. Routing changes at every step,
so each expert's rows are padded to one of a few numbers, by repeating its last row with a weight of zero.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from moekit.kernels.cpu import threads
from moekit.kernels.operands import Call

Result = TypeVar("Result")

_ELEMENTS = 2**19  # in a block's widest tensor, unless one expert alone has more


class Block(NamedTuple):
    """Consecutive experts that have rows. Each has its own GEMMs, and they share every other op."""

    experts: list[int]
    sizes: list[int]  # with padding; they add up to n
    rows: slice  # of Z
    source: Tensor  # [n], each padded row's row of Z
    real: Tensor  # which of the n rows are not padding
    padding: Tensor  # and which are
    tokens: Tensor  # [n]
    scale: Tensor  # [n, 1]

    def split(self, *tensors: Tensor) -> Iterator[tuple]:
        """Each expert's number, with its part of each tensor of n rows."""
        return zip(self.experts, *(tensor.split_with_sizes(self.sizes) for tensor in tensors), strict=True)


def padded_size(rows: int) -> int:
    """Exact up to 32, then a multiple of 8, and from 256 on one of 16 numbers in each doubling."""
    step = 1 if rows <= 32 else max(8, 1 << rows.bit_length() - 5)
    return -(-rows // step) * step


def cut(call: Call, scale_dtype: torch.dtype) -> list[Block]:
    sizes = call.permutation.group_sizes()
    exact = sizes.tolist()
    padded = list(map(padded_size, exact))

    room = sizes.new_tensor(padded)
    expert = torch.repeat_interleave(room, output_size=sum(padded))
    overshoot = torch.arange(1, len(expert) + 1, device=room.device) - (room.cumsum(0) - room + sizes)[expert]
    source = call.permutation.group_ends[expert] - 1 + overshoot.clamp(max=0)  # the last real row overshoots by 0
    tokens = call.permutation.row_to_token()[source]
    real, padding = (overshoot <= 0).nonzero()[:, 0], (overshoot > 0).nonzero()[:, 0]
    scale = call.row_scale(scale_dtype)[source].masked_fill_(overshoot[:, None] > 0, 0)

    # On a GPU a block is one expert, so that rows race for a token only if it names an expert twice.
    most = _ELEMENTS // max(call.experts.weight1[0].shape) if call.x.is_cpu else 0
    blocks, rows, own = [], slice(0, 0), slice(0, 0)
    for experts in _runs(padded, most):
        own_sizes = [padded[each] for each in experts]
        rows = slice(rows.stop, rows.stop + sum(exact[each] for each in experts))
        own = slice(own.stop, own.stop + sum(own_sizes))
        places = real[rows] - own.start, padding[own.start - rows.start : own.stop - rows.stop] - own.start
        blocks.append(Block(experts, own_sizes, rows, source[own], *places, tokens[own], scale[own]))
    return blocks


def _runs(sizes: list[int], most: int) -> list[list[int]]:
    """The experts that have rows, in runs of at most `most` rows or of one expert."""
    runs: list[list[int]] = []
    total = 0
    for expert, size in enumerate(sizes):
        if size and runs and total + size <= most:
            runs[-1].append(expert)
            total += size
        elif size:
            runs.append([expert])
            total = size
    return runs


def run(work: Callable[[Block], Result], finish: Callable[[Result], object], blocks: list[Block], call: Call) -> None:
    """`finish(work(block))` for each block, with the calls of `finish` in an order that timing cannot change."""
    # A user's own activation is not known to be safe in threads.
    count = threads.available() if call.x.is_cpu and call.activation.is_named else 1
    # A block that would leave the other cores idle for long gets all of them instead.
    most = sum(sum(block.sizes) for block in blocks) // (2 * count)
    if count == 1 or sum(sum(block.sizes) <= most for block in blocks) < count:
        most = 0
    for block in blocks:
        if sum(block.sizes) > most:
            finish(work(block))
    if most:
        threads.side_by_side(work, finish, [block for block in blocks if sum(block.sizes) <= most])
