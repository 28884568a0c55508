"""Cutting the sorted rows into tiles that each belong to one expert.

With group ends [3, 3, 4] and tiles of 2 rows, the table of (expert, start, end) is

    [[0, 0, 2], [0, 2, 3], [2, 3, 4], [0, 0, 0], ...]

Its length is a bound that the host knows without asking the device. Programs skip an empty tile.
"""

from contextvars import copy_context
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.permutation import Permutation
from moekit.kernels.triton.portable import cdiv, launch, steps
from moekit.kernels.triton.tiles import ALL_REGISTERS, Tile, Tiling

# Neighbouring programs take this many row tiles through the same columns, to share the weights in L2.
_BAND = 8
BAND = tl.constexpr(_BAND)


class Plan(NamedTuple):
    permutation: Permutation
    tiling: Tiling
    table: Tensor  # [tiles, 3] int32
    busiest_first: Tensor  # [E] int32: the experts by their number of rows, and then by id
    programs: int | None = None  # of a persistent GEMM. If unset, as many as the GPU holds at once


def plan_tiles(permutation: Permutation, tiling: Tiling) -> Plan:
    ends = permutation.group_ends
    table = _empty_table(permutation, tiling)
    order = torch.empty_like(ends)
    sizes = {"ROWS": tiling.up.rows, "BLOCK": 128, "maxnreg": ALL_REGISTERS}
    launch(_plan_tiles, ends.numel(), ends, table, order, table.shape[0], **sizes)
    return Plan(permutation, tiling, table, order)


def plan_tiles_in_torch(permutation: Permutation, tiling: Tiling) -> Plan:
    table = _empty_table(permutation, tiling).zero_()
    height = tiling.up.rows
    tiles = [
        (expert, start, min(start + height, rows.stop))
        for expert, rows in enumerate(permutation.group_rows())
        for start in range(rows.start, rows.stop, height)
    ]
    table[: len(tiles)] = table.new_tensor(tiles).view(-1, 3)
    order = permutation.group_sizes().argsort(descending=True, stable=True)
    return Plan(permutation, tiling, table, order.int())


def _empty_table(permutation: Permutation, tiling: Tiling) -> Tensor:
    rows = permutation.row_to_slot.numel()
    most = min(rows, rows // tiling.up.rows + permutation.group_ends.numel())
    return permutation.group_ends.new_empty(cdiv(most, _BAND) * _BAND, 3)


def launch_over_tiles(kernel: Any, plan: Plan, tile: Tile, column_blocks: int, *arguments: Any, **options: Any) -> None:
    """Launch a GEMM, whose first two parameters are the table and its number of tiles in all blocks of columns."""
    tiles = plan.table.shape[0] * column_blocks
    if not tile.persistent:
        launch(kernel, tiles, plan.table, tiles, *arguments, PERSISTENT=False, **options)
        return
    device = plan.table.device
    programs = min(tiles, plan.programs or tile.programs_at_once(device))
    context = copy_context()  # so that the user's own allocator stays
    # A program writes its TMA descriptor to memory that Triton asks for.
    context.run(triton.set_allocator, lambda size, *_: torch.empty(size, dtype=torch.uint8, device=device))
    context.run(launch, kernel, programs, plan.table, tiles, *arguments, PERSISTENT=True, **options)


@triton.jit
def expert_span(group_ends: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(group_ends + expert - 1, expert > 0, other=0), tl.load(group_ends + expert)


@triton.jit(do_not_specialize=["length"])
def _plan_tiles(
    group_ends: tl.tensor,
    table: tl.tensor,
    busiest_first: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per expert compares it with the others, and writes its tiles. The last one also clears the rest."""
    expert = tl.program_id(0)
    last = tl.num_programs(0) - 1
    start, end = expert_span(group_ends, expert)
    lanes = tl.arange(0, BLOCK)
    earlier_tiles = tl.zeros([BLOCK], tl.int64)
    busier = tl.zeros([BLOCK], tl.int32)
    for first in steps(0, last + 1, BLOCK):
        others = first + lanes
        starts, ends = expert_span(group_ends, tl.minimum(others, last))
        sizes = ends - starts
        earlier_tiles += tl.where(others < expert, (sizes.to(tl.int64) + ROWS - 1) // ROWS, 0)
        comes_first = tl.where(others < expert, sizes >= end - start, sizes > end - start)
        busier += (comes_first & (others <= last)).to(tl.int32)
    tl.store(busiest_first + tl.sum(busier), expert)

    first_tile = tl.sum(earlier_tiles)
    num_tiles = tl.where(expert == last, length - first_tile, ((end - start).to(tl.int64) + ROWS - 1) // ROWS)
    for done in steps(0, num_tiles, BLOCK):
        tiles = done + lanes.to(tl.int64)
        rows = start + tiles * ROWS
        entries = table + 3 * (first_tile + tiles)
        tl.store(entries, tl.where(rows < end, expert, 0), tiles < num_tiles)
        tl.store(entries + 1, tl.where(rows < end, rows, 0).to(tl.int32), tiles < num_tiles)
        tl.store(entries + 2, tl.where(rows < end, tl.minimum(rows + ROWS, end), 0).to(tl.int32), tiles < num_tiles)


@triton.jit
def count_turns(num_tiles: tl.tensor, PERSISTENT: tl.constexpr) -> tl.tensor:
    """How many tiles this program takes. The compiler drops a loop that has one turn."""
    if PERSISTENT:
        return tl.cdiv(num_tiles - tl.program_id(0), tl.num_programs(0))
    else:
        return 1


@triton.jit
def find_tile(table: tl.tensor, turn: tl.tensor, column_blocks: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's expert, first row, number of rows, and block of columns."""
    tile = turn * tl.num_programs(0) + tl.program_id(0)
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
