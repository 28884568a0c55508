"""Cutting the sorted rows into tiles that each belong to one expert.

With group ends [3, 3, 4] and tiles of 2 rows, the table of (expert, start, end) is

    [[0, 0, 2], [0, 2, 3], [2, 3, 4], [0, 0, 0], ...]

Its length is a bound that the host knows without asking the device. Programs that draw an empty tile return.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.permutation import Permutation
from moekit.kernels.triton.portable import launch, steps
from moekit.kernels.triton.tiles import Tiling

# Neighbouring programs take this many row tiles through the same columns, to share the weights in L2.
BAND = tl.constexpr(8)


class Plan(NamedTuple):
    permutation: Permutation
    tiling: Tiling
    table: Tensor  # [tiles, 3] int32


def plan_tiles(permutation: Permutation, tiling: Tiling) -> Plan:
    ends = permutation.group_ends
    table = _empty_table(permutation, tiling)
    launch(_plan_tiles, len(ends), ends, table, ROWS=tiling.up.rows, BLOCK=128)
    return Plan(permutation, tiling, table)


def plan_tiles_in_torch(permutation: Permutation, tiling: Tiling) -> Plan:
    table = _empty_table(permutation, tiling)
    height = tiling.up.rows
    tiles = [
        (expert, start, min(start + height, rows.stop))
        for expert, rows in enumerate(permutation.group_rows())
        for start in range(rows.start, rows.stop, height)
    ]
    table[: len(tiles)] = table.new_tensor(tiles).view(-1, 3)
    return Plan(permutation, tiling, table)


def _empty_table(permutation: Permutation, tiling: Tiling) -> Tensor:
    rows = len(permutation.row_to_slot)
    experts = len(permutation.group_ends)
    most = min(rows, rows // tiling.up.rows + experts)
    return permutation.group_ends.new_zeros(triton.cdiv(most, BAND.value) * BAND.value, 3, dtype=torch.int32)


@triton.jit
def expert_span(group_ends: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(group_ends + expert - 1, expert > 0, other=0), tl.load(group_ends + expert)


@triton.jit
def _plan_tiles(group_ends: tl.tensor, table: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """One program per expert counts the tiles before its own, and writes its own."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int64)
    for first in steps(0, expert, BLOCK):
        starts, ends = expert_span(group_ends, tl.minimum(first + lanes, expert))
        earlier += tl.where(first + lanes < expert, ((ends - starts).to(tl.int64) + ROWS - 1) // ROWS, 0)
    table += 3 * tl.sum(earlier)

    start, end = expert_span(group_ends, expert)
    for first in steps(0, ((end - start).to(tl.int64) + ROWS - 1) // ROWS, BLOCK):
        tiles = first + lanes.to(tl.int64)
        rows = start + tiles * ROWS
        tl.store(table + 3 * tiles, expert, rows < end)
        tl.store(table + 3 * tiles + 1, rows.to(tl.int32), rows < end)
        tl.store(table + 3 * tiles + 2, tl.minimum(rows + ROWS, end).to(tl.int32), rows < end)


@triton.jit
def find_tile(table: tl.tensor, column_blocks: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's expert, first row, number of rows, and block of columns."""
    band = tl.program_id(0) // (BAND * column_blocks)
    within = tl.program_id(0) % (BAND * column_blocks)
    entry = table + 3 * (band * BAND + within % BAND).to(tl.int64)
    start = tl.load(entry + 1)
    return tl.load(entry), start.to(tl.int64), tl.load(entry + 2) - start, within // BAND


@triton.jit
def tile_rows(start: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's rows, and which are real. The others repeat its last row, so that loads need no mask."""
    lanes = tl.arange(0, ROWS)
    return start + tl.minimum(lanes, count - 1), lanes < count
