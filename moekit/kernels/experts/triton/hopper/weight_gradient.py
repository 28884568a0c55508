"""dW1 and dW2: for each expert, the transpose of its rows on the left times its rows on the right.

One side is gathered from the tokens, and TMA loads the other. Jobs come busiest first, as in the portable kernel.
TMA adds a tile to `main_grad` without loading it. Each element has one writer, so the bits repeat.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.triton.gemm import expert_position, gemm_constants
from moekit.kernels.experts.triton.hopper import Descriptor, Shared, gl, pipeline
from moekit.kernels.experts.triton.hopper.descriptors import aligned, matrices, row_box, sorted_rows
from moekit.kernels.experts.triton.hopper.pipeline import DEPTH, OPTIONS, ROWS, SLAB, Ring
from moekit.kernels.experts.triton.plan import Plan, find_job
from moekit.kernels.experts.triton.stack import Stack
from moekit.kernels.experts.triton.tiles import HopperTile
from moekit.kernels.launch import rounded_to, steps


def weight_gradient(
    gemm: str, out: Stack, tokens: Tensor, rows: Tensor, parts: Tensor, plan: Plan, tile: HopperTile, accumulate: bool
) -> None:
    """`parts` [n, height, width] gets the busiest expert's result, in n parts, unless n is 0."""
    num_parts, height, width = parts.shape
    permutation = plan.permutation
    # With no parts, nothing is stored through their descriptor. It only has to be a valid one, of fp32.
    stack = Stack(parts if num_parts else plan.table.view(torch.float32), None, height * width, width, 1)
    gl.launch(
        _weight_gradient,
        plan.persistent_programs(),
        permutation.group_ends,
        plan.busiest_first,
        plan.busiest_first.shape[0],
        max(num_parts, 1),
        permutation.row_to_slot,
        aligned(tokens),
        sorted_rows(rows, DEPTH.value, ROWS.value if gemm == "dw1" else tile.columns),
        matrices(out, height, width, SLAB.value, tile.chunk),
        out.table,
        matrices(stack, height, width, SLAB.value, tile.chunk),
        height,
        width,
        gemm_constants(tile, gemm=gemm, k=permutation.slot_to_row.shape[1], gathers=True, accumulate=accumulate),
        **OPTIONS,
    )


class Work(NamedTuple):
    group_ends: tl.tensor
    busiest_first: tl.tensor
    num_parts: tl.tensor
    tiles: tl.tensor  # of all jobs
    height: tl.tensor  # of a gradient
    width: tl.tensor


class Tile(NamedTuple):
    job: tl.tensor
    expert: tl.tensor
    start: tl.tensor  # of the rows that are summed
    count: tl.tensor  # type: ignore[assignment]
    row: tl.tensor  # of the gradient
    column: tl.tensor


@gl.jit(do_not_specialize=["experts", "num_parts"])
def _weight_gradient(
    group_ends: tl.tensor,
    busiest_first: tl.tensor,
    experts: tl.tensor,
    num_parts: tl.tensor,
    row_to_slot: tl.tensor,
    tokens: tl.tensor,
    rows: "Descriptor",
    out: "Descriptor",
    positions: "tl.tensor | None",
    parts: "Descriptor",
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
) -> None:
    loaded = gl.box_buffers(rows, C.stages)
    gathered = gl.gather_buffers(rows.dtype, C.stages, DEPTH, C.columns if C.gemm == "dw1" else ROWS)
    left = loaded if C.gemm == "dw1" else gathered
    right = gathered if C.gemm == "dw1" else loaded
    ring = pipeline.make_ring(left, right, C)
    tiles = (experts + num_parts - 1) * tl.cdiv(height, ROWS) * tl.cdiv(width, C.columns)
    work = Work(group_ends, busiest_first, num_parts, tiles, height, width)
    first = Destinations(out, positions, parts, *_staging(out, parts, C))
    second = Destinations(out, positions, parts, *_staging(out, parts, C))
    gl.fence()
    gl.warp_specialize(
        [
            (_multiply_tiles, (ring, work, first, 0, C)),
            (_multiply_tiles, (ring, work, second, 1, C)),
            (_load_tiles, (ring, work, row_to_slot, tokens, gathered, rows, loaded, C)),
        ],
        [4, 4],
        [208, 88],
    )


class Destinations(NamedTuple):
    """One multiplying group's."""

    out: "Descriptor"
    positions: "tl.tensor | None"
    parts: "Descriptor"
    staging: "Shared"
    part_staging: "Shared"


@gl.jit
def _staging(out: "Descriptor", parts: "Descriptor", C: tl.constexpr) -> tuple["Shared", "Shared"]:
    staging = gl.box_buffers(out, C.buffers)
    return staging, staging if out.dtype == parts.dtype else gl.box_buffers(parts, 1)


@gl.jit
def _find_tile(work: Work, index: tl.tensor, C: tl.constexpr) -> Tile:
    down = tl.cdiv(work.height, ROWS)
    across = tl.cdiv(work.width, C.columns)
    number = tl.minimum(pipeline.own_tile(index), work.tiles - 1)  # the groups look ahead, also past the end
    job = number // (down * across)
    expert, start, end = find_job(work.group_ends, work.busiest_first, job, work.num_parts)
    row, column = pipeline.in_bands(number % (down * across), down, across)
    return Tile(job, expert, start, end - start, row * ROWS, column * C.columns)


@gl.jit
def _load_tiles(
    ring: Ring,
    work: Work,
    row_to_slot: tl.tensor,
    tokens: tl.tensor,
    gathered: "Shared",
    rows: "Descriptor",
    loaded: "Shared",
    C: tl.constexpr,
) -> None:
    """It reads the rows' slots two steps ahead, and the jobs a tile ahead."""
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    DW1: tl.constexpr = C.gemm == "dw1"
    lanes = gl.arange(0, DEPTH, gl.SliceLayout(1, LAYOUT))
    hidden = work.width if DW1 else work.height
    following = _find_tile(work, 0, C)
    step = 0
    for index in steps(0, pipeline.count_own(work.tiles)):
        tile = following
        slots = _slots(row_to_slot, tile, lanes)
        next_slots = _slots(row_to_slot, tile, DEPTH + lanes)
        following = _find_tile(work, index + 1, C)
        columns = gl.arange(0, gathered.shape[2], gl.SliceLayout(0, LAYOUT))[None, :]
        columns += tile.column if DW1 else tile.row
        for done in steps(0, tile.count, DEPTH):
            later_slots = _slots(row_to_slot, tile, done + 2 * DEPTH + lanes)
            stage = pipeline.next_stage(ring, step, 2 * DEPTH * (ROWS if DW1 else C.columns), C)
            full = ring.full.index(stage)
            box = row_box(tile.start, tile.count, done, tile.row if DW1 else tile.column, 0)
            gl.tma_load(rows, box, full, loaded.index(stage))
            sources = tokens + (slots // C.k).to(tl.int64)[:, None] * hidden + columns
            gl.gather(gathered.index(stage), sources, (done + lanes < tile.count)[:, None] & (columns < hidden))
            gl.arrive_after_gathers(full, increment_count=False)
            slots = next_slots
            next_slots = later_slots
            step += 1


@gl.jit
def _slots(row_to_slot: tl.tensor, tile: Tile, rows: tl.tensor) -> tl.tensor:
    return tl.load(row_to_slot + tile.start + rows, rows < tile.count, other=0)


@gl.jit
def _multiply_tiles(ring: Ring, work: Work, to: Destinations, GROUP: tl.constexpr, C: tl.constexpr) -> None:
    """Tiles differ in depth, so in ping-pong each group also counts the other's steps."""
    ROW: tl.constexpr = 0 if C.pingpong else GROUP * SLAB
    following = _find_tile(work, 0, C)
    step = 0
    stored = 0
    for index in steps(0, pipeline.count_own(work.tiles)):
        tile = following
        following = _find_tile(work, index + 1, C)
        depth = tl.cdiv(tile.count, DEPTH)
        if not C.pingpong or index % 2 == GROUP:
            rows = work.height - tile.row - ROW
            top, bottom = pipeline.multiply(ring, index, step, depth, rows, GROUP, C)
            for row in steps(ROW, tl.minimum(rows, ROWS if C.pingpong else SLAB) + ROW, SLAB):
                stored = _deliver(top, work, tile, row, to, stored, C)
                if C.pingpong:
                    top = bottom
        step += depth
    gl.tma_store_wait(0)


@gl.jit
def _deliver(
    slab: tl.tensor, work: Work, tile: Tile, row: tl.tensor, to: Destinations, stored: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    if (work.num_parts > 1) & (tile.job < work.num_parts):
        for INDEX in tl.static_range(C.columns // C.chunk):
            box = [tile.job, 0, 0, tile.row + row, tile.column + INDEX * C.chunk]
            part = pipeline.chunk_of(slab, INDEX, C.chunk)
            stored = pipeline.store_chunk(part, to.parts, box, to.part_staging, stored)
    elif not C.accumulate or tile.count > 0:
        position = expert_position(to.positions, tile.expert).to(tl.int32)
        for INDEX in tl.static_range(C.columns // C.chunk):
            box = [position, 0, 0, tile.row + row, tile.column + INDEX * C.chunk]
            values = rounded_to(pipeline.chunk_of(slab, INDEX, C.chunk), to.out.dtype)
            stored = pipeline.store_chunk(values, to.out, box, to.staging, stored, C.accumulate)
    return stored
