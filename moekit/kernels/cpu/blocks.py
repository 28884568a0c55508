"""Cutting the sorted rows into blocks that stay in a core's cache, and sharing them among the cores.

oneDNN compiles a GEMM for each new number of rows, and remembers about a thousand. Routing changes at every step,
so where oneDNN is used, each expert's rows are padded to one of a few numbers, by repeating its last row with a
weight of zero.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from moekit.kernels.cpu import gemm, threads
from moekit.kernels.operands import Call

Result = TypeVar("Result")

_ELEMENTS = 2**19  # in a block's widest tensor, unless one expert alone has more


class Padding(NamedTuple):
    source: Tensor  # [n], the real row that each row of a block is, or repeats
    real: Tensor  # which of the n rows are not padding
    filler: Tensor  # and which are


class Block(NamedTuple):
    """Consecutive experts that have rows. Each has its own GEMMs, and they share every other op."""

    experts: list[int]
    sizes: list[int]  # with any padding; they add up to n
    rows: slice  # of Z
    padding: Padding | None
    tokens: Tensor  # [n]
    scale: Tensor  # [n, 1]

    def split(self, *tensors: Tensor) -> Iterator[tuple]:
        """Each expert's number, with its part of each tensor of n rows."""
        return zip(self.experts, *(tensor.split_with_sizes(self.sizes) for tensor in tensors), strict=True)

    def read(self, whole: Tensor) -> Tensor:
        """This block's n rows of a tensor that has Z's rows. It may be a view."""
        own = whole[self.rows]
        return own if self.padding is None else own.index_select(0, self.padding.source)

    def write(self, whole: Tensor, own: Tensor) -> None:
        """The opposite of `read`."""
        if self.padding is None:
            whole[self.rows] = own
        else:
            torch.index_select(own, 0, self.padding.real, out=whole[self.rows])


def padded_size(rows: int) -> int:
    """Exact up to 32, then a multiple of 8, and from 256 on one of 16 numbers in each doubling."""
    step = 1 if rows <= 32 else max(8, 1 << rows.bit_length() - 5)
    return -(-rows // step) * step


def cut(call: Call, scale_dtype: torch.dtype) -> list[Block]:
    bounds = [0, *call.permutation.group_ends.tolist()]
    sizes = [end - start for start, end in pairwise(bounds)]
    matrix = call.experts.weight1[0]
    pads = gemm.goes_to_onednn(call.x, max(sizes), matrix)
    all_tokens = call.permutation.row_to_token().long()
    all_scales = call.row_scale(scale_dtype)

    # On a GPU a block is one expert, so that rows race for a token only if it names an expert twice.
    max_rows = _ELEMENTS // max(matrix.shape) if call.x.is_cpu else 0
    blocks = []
    for experts in _runs(sizes, max_rows):
        rows = slice(bounds[experts[0]], bounds[experts[-1] + 1])
        block = Block(experts, [sizes[each] for each in experts], rows, None, all_tokens[rows], all_scales[rows])
        blocks.append(_padded(block) if pads else block)
    return blocks


def _padded(block: Block) -> Block:
    sizes = list(map(padded_size, block.sizes))
    if sizes == block.sizes:
        return block
    # With 2 real rows padded to 3, and then 1 to 2: is_real [1, 1, 0, 1, 0] and source [0, 1, 1, 2, 2].
    runs = [length for real, size in zip(block.sizes, sizes, strict=True) for length in (real, size - real)]
    is_real = np.repeat([True, False] * len(sizes), runs)
    padding = Padding(*map(torch.from_numpy, (is_real.cumsum() - 1, is_real.nonzero()[0], (~is_real).nonzero()[0])))
    scale = block.scale.index_select(0, padding.source).index_fill_(0, padding.filler, 0)
    return Block(block.experts, sizes, block.rows, padding, block.tokens.index_select(0, padding.source), scale)


def _runs(sizes: list[int], max_rows: int) -> list[list[int]]:
    """The experts that have rows, in runs of at most `max_rows` rows or of one expert."""
    runs: list[list[int]] = []
    total = 0
    for expert, size in enumerate(sizes):
        if size and runs and total + size <= max_rows:
            runs[-1].append(expert)
            total += size
        elif size:
            runs.append([expert])
            total = size
    return runs


def run(work: Callable[[Block], Result], finish: Callable[[Result], object], blocks: list[Block], call: Call) -> None:
    """`finish(work(block))` for each block, with the calls of `finish` in an order that timing cannot change."""
    # A user's own activation is not known to be safe in threads.
    cores = threads.available() if call.x.is_cpu and call.activation.is_named else 1
    # A block that would leave the other cores idle for long gets all of them instead.
    max_rows = sum(sum(block.sizes) for block in blocks) // (2 * cores)
    if cores == 1 or sum(sum(block.sizes) <= max_rows for block in blocks) < cores:
        max_rows = 0
    for block in blocks:
        if sum(block.sizes) > max_rows:
            finish(work(block))
    if max_rows:
        threads.side_by_side(work, finish, [block for block in blocks if sum(block.sizes) <= max_rows])
