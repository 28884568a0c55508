"""Cutting the sorted rows into tiles that each belong to one expert.

With group ends [3, 3, 4] and tiles of 2 rows, the table of (expert, start, end) is

    [[0, 0, 2], [0, 2, 3], [2, 3, 4], [3, 0, 0], ...]

Its length is a bound that the host knows without asking the device. Programs skip an empty tile. At least one
ends the table, and each holds the number of real tiles in place of an expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.triton.tiles import ALL_REGISTERS, Tiling, count_sms
from moekit.kernels.launch import cdiv, constants, launch, steps
from moekit.kernels.permute.permutation import Permutation

# Neighbouring programs take this many row tiles through the same columns, to share the weights in L2.
_BAND = 8
BAND = tl.constexpr(_BAND)


class Plan(NamedTuple):
    permutation: Permutation
    tiling: Tiling
    table: Tensor  # [tiles, 3] int32
    busiest_first: Tensor  # [E] int32: the experts by their number of rows, and then by id
    programs: int | None = None  # of a Hopper GEMM, if not one for each SM

    def persistent_programs(self) -> int:
        return self.programs or count_sms(self.table.device)


def plan_tiles(permutation: Permutation, tiling: Tiling) -> Plan:
    ends = permutation.group_ends
    table = _empty_table(permutation, tiling)
    order = torch.empty_like(ends)
    sizes = constants(rows=tiling.up.rows, block=128)
    launch(_plan_tiles, ends.numel(), ends, table, order, table.shape[0], sizes, maxnreg=ALL_REGISTERS)
    return Plan(permutation, tiling, table, order)


def plan_tiles_in_torch(permutation: Permutation, tiling: Tiling) -> Plan:
    table = _empty_table(permutation, tiling).zero_()
    height = tiling.up.rows
    tiles = [
        (expert, start, min(start + height, rows.stop))
        for expert, rows in enumerate(permutation.group_rows())
        for start in range(rows.start, rows.stop, height)
    ]
    table[:, 0] = len(tiles)
    table[: len(tiles)] = table.new_tensor(tiles).view(-1, 3)
    order = permutation.group_sizes().argsort(descending=True, stable=True)
    return Plan(permutation, tiling, table, order.int())


def _empty_table(permutation: Permutation, tiling: Tiling) -> Tensor:
    rows = permutation.row_to_slot.numel()
    most = min(rows, rows // tiling.up.rows + permutation.group_ends.numel())
    return permutation.group_ends.new_empty(cdiv(most + 1, _BAND) * _BAND if rows else 0, 3)


@triton.jit
def expert_span(group_ends: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(group_ends + expert - 1, expert > 0, other=0), tl.load(group_ends + expert)


@triton.jit(do_not_specialize=["length"])
def _plan_tiles(
    group_ends: tl.tensor, table: tl.tensor, busiest_first: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> None:
    """One program per expert compares it with the others, and writes its tiles. The last one also fills the rest."""
    expert = tl.program_id(0)
    last = tl.num_programs(0) - 1
    start, end = expert_span(group_ends, expert)
    lanes = tl.arange(0, C.block)
    earlier_tiles = tl.zeros([C.block], tl.int64)
    busier = tl.zeros([C.block], tl.int32)
    for first in steps(0, last + 1, C.block):
        others = first + lanes
        starts, ends = expert_span(group_ends, tl.minimum(others, last))
        sizes = ends - starts
        earlier_tiles += tl.where(others < expert, (sizes.to(tl.int64) + C.rows - 1) // C.rows, 0)
        comes_first = tl.where(others < expert, sizes >= end - start, sizes > end - start)
        busier += (comes_first & (others <= last)).to(tl.int32)
    tl.store(busiest_first + tl.sum(busier), expert)

    first_tile = tl.sum(earlier_tiles)
    own_tiles = ((end - start).to(tl.int64) + C.rows - 1) // C.rows
    num_tiles = tl.where(expert == last, length - first_tile, own_tiles)
    for done in steps(0, num_tiles, C.block):
        tiles = done + lanes.to(tl.int64)
        rows = start + tiles * C.rows
        entries = table + 3 * (first_tile + tiles)
        tl.store(entries, tl.where(rows < end, expert, (first_tile + own_tiles).to(tl.int32)), tiles < num_tiles)
        tl.store(entries + 1, tl.where(rows < end, rows, 0).to(tl.int32), tiles < num_tiles)
        tl.store(entries + 2, tl.where(rows < end, tl.minimum(rows + C.rows, end), 0).to(tl.int32), tiles < num_tiles)


@triton.jit
def find_job(
    group_ends: tl.tensor, busiest_first: tl.tensor, job: tl.tensor, num_parts: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The expert, start and end of a weight gradient's `job`: the busiest expert's parts, then the other experts."""
    expert = tl.load(busiest_first + tl.maximum(job - num_parts + 1, 0))
    start, end = expert_span(group_ends, expert)
    size = tl.cdiv(end - start, num_parts)
    part_start = tl.minimum(start + tl.minimum(job, num_parts) * size, end)
    is_part = job < num_parts
    return expert, tl.where(is_part, part_start, start), tl.where(is_part, tl.minimum(part_start + size, end), end)


@triton.jit
def find_tile(table: tl.tensor, column_blocks: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's expert, first row, number of rows, and block of columns."""
    tile = tl.program_id(0)
    band = tile // (BAND * column_blocks)
    within = tile % (BAND * column_blocks)
    entry = table + 3 * (band * BAND + within % BAND).to(tl.int64)
    start = tl.load(entry + 1)
    return tl.load(entry), start.to(tl.int64), tl.load(entry + 2) - start, within // BAND


@triton.jit
def tile_rows(start: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's rows, and which are real. The others repeat its last row, so that loads need no mask."""
    lanes = tl.arange(0, ROWS)
    return start + tl.minimum(lanes, count - 1), lanes < count
