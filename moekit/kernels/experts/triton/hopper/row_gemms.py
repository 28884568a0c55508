"""The four GEMMs that multiply a tile of rows by one expert's matrix: one kernel, with an epilogue for each.

`up` and `down_backward` gather their rows from the tokens. TMA cannot on sm90, so the loader's threads copy them.
"""

from typing import NamedTuple

import triton.language as tl

from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.triton.activations import activate
from moekit.kernels.experts.triton.gemm import (
    RowGemm,
    block_columns,
    expert_position,
    gemm_constants,
    load_bias,
    unit_columns,
)
from moekit.kernels.experts.triton.hopper import Descriptor, Shared, gl, pipeline
from moekit.kernels.experts.triton.hopper.descriptors import aligned, gated_matrices, matrices, row_box, sorted_rows
from moekit.kernels.experts.triton.hopper.pipeline import DEPTH, OPTIONS, ROWS, SLAB, Ring
from moekit.kernels.experts.triton.plan import Plan
from moekit.kernels.experts.triton.stack import NO_TENSORS, Stack
from moekit.kernels.experts.triton.tiles import HopperTile
from moekit.kernels.launch import rounded_to, steps


def launch(
    gemm: str, plan: Plan, tile: HopperTile, op: RowGemm, stack: Stack, bias: Stack, k: int, activation: Activation
) -> None:
    """It takes no adapter's part, and `down_backward` leaves the bias's share out of ds."""
    if gemm in ("dx", "down_backward"):
        weights = matrices(stack, op.inner, op.width, DEPTH.value, tile.columns)
    elif activation.gated:
        weights = gated_matrices(stack, op.width, op.inner, activation.interleave, tile.columns // 2, DEPTH.value)
    else:
        weights = matrices(stack, op.width, op.inner, tile.columns, DEPTH.value)
    z = op.z  # a descriptor does not keep a copy alive
    if gemm == "down_backward":
        bias = NO_TENSORS
        z = aligned(z)
        if activation.clamp or activation.tanh_clamp or activation.tanh_clamp_up or activation.interleave:
            tile = tile._replace(pingpong=False)  # beside two slabs, their derivatives would spill registers
    gathers = gemm in ("up", "down_backward")
    source = aligned(op.source) if gathers else sorted_rows(op.source, ROWS.value, DEPTH.value)
    out = sorted_rows(op.out, SLAB.value, tile.chunk)
    sides = 2 if activation.gated and not activation.interleave else 1
    z_and_dz = [None if each is None else sorted_rows(each, SLAB.value, tile.chunk, sides) for each in (z, op.dz)]
    rows = (plan.table, plan.table.shape[0], op.row_to_slot, op.scales)
    operands = (source, weights, stack.table, bias, op.inner, op.width)
    settings = gemm_constants(tile, activation, gemm == "up", gemm=gemm, k=k, gathers=gathers)
    gl.launch(_row_gemm, plan.persistent_programs(), *rows, *operands, out, *z_and_dz, op.ds, settings, **OPTIONS)


class Work(NamedTuple):
    table: tl.tensor  # the plan's
    row_tiles: tl.tensor
    blocks: tl.tensor  # of columns
    row_to_slot: tl.tensor
    inner: tl.tensor


class Epilogue(NamedTuple):
    scales: tl.tensor  # the routing weights
    bias: Stack
    width: tl.tensor  # of `out`
    out: "Descriptor"  # s ⊙ A where there is an activation
    z: "Descriptor"  # written by `up`, and read by `down_backward`
    dz: "Descriptor"
    ds: tl.tensor


class Group(NamedTuple):
    """What one multiplying warp group works with."""

    ring: Ring
    work: Work
    epilogue: Epilogue
    staging: Shared
    z_full: Shared  # [2] barriers, for `down_backward`


class Tile(NamedTuple):
    expert: tl.tensor
    start: tl.tensor  # its first row
    count: tl.tensor  # type: ignore[assignment]
    block: tl.tensor


@gl.jit(do_not_specialize=["table_length"])
def _row_gemm(
    table: tl.tensor,
    table_length: tl.tensor,
    row_to_slot: tl.tensor,
    scales: tl.tensor,
    source: "Descriptor",
    weights: "Descriptor",
    positions: "tl.tensor | None",
    bias: Stack,
    inner: tl.tensor,
    width: tl.tensor,
    out: "Descriptor",
    z: "Descriptor",
    dz: "Descriptor",
    ds: "tl.tensor | None",
    C: tl.constexpr,
) -> None:
    BUFFERS: tl.constexpr = 2 * (C.halves + 1) if C.gemm == "down_backward" else C.buffers
    if C.gathers:  # noqa: SIM108
        left = gl.gather_buffers(weights.dtype, C.stages, ROWS, DEPTH)
    else:
        left = gl.box_buffers(source, C.stages)
    ring = pipeline.make_ring(left, gl.box_buffers(weights, C.stages), C)
    work = Work(table, tl.load(table + 3 * (table_length - 1)), tl.cdiv(width, C.units), row_to_slot, inner)
    epilogue = Epilogue(scales, bias, width, out, z, dz, ds)
    first = Group(ring, work, epilogue, gl.box_buffers(out, BUFFERS), gl.barriers(2, 1))
    second = Group(ring, work, epilogue, gl.box_buffers(out, BUFFERS), gl.barriers(2, 1))
    gl.fence()
    gl.warp_specialize(
        [
            (_multiply_tiles, (first, 0, C)),
            (_multiply_tiles, (second, 1, C)),
            (_load_tiles, (ring, work, source, weights, positions, C)),
        ],
        [4, 4 if C.gathers else 1],
        [224, 56],
    )


@gl.jit
def _find_tile(work: Work, index: tl.tensor) -> Tile:
    row, block = pipeline.in_bands(pipeline.own_tile(index), work.row_tiles, work.blocks)
    entry = work.table + 3 * row
    start = tl.load(entry + 1)
    return Tile(tl.load(entry), start, tl.load(entry + 2) - start, block)


@gl.jit
def _load_tiles(
    ring: Ring, work: Work, source: "Descriptor", weights: "Descriptor", positions: "tl.tensor | None", C: tl.constexpr
) -> None:
    """The ring's stages keep the other groups busy while it looks up the next tile."""
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    step = 0
    for index in steps(0, pipeline.count_own(work.row_tiles * work.blocks)):
        tile = _find_tile(work, index)
        position = expert_position(positions, tile.expert).to(tl.int32)
        if C.gathers:
            lanes = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
            columns = gl.arange(0, DEPTH, gl.SliceLayout(0, LAYOUT))[None, :]
            slots = tl.load(work.row_to_slot + tile.start + lanes, lanes < tile.count, other=0)
            tokens = source + (slots // C.k).to(tl.int64)[:, None] * work.inner + columns
        for done in steps(0, work.inner, DEPTH):
            stage = pipeline.next_stage(ring, step, 2 * DEPTH * (C.columns if C.gathers else C.columns + ROWS), C)
            full = ring.full.index(stage)
            gl.tma_load(weights, _weights_box(position, tile.block, done, C), full, ring.right.index(stage))
            if C.gathers:
                real = lanes[:, None] < tl.where(columns < work.inner - done, tile.count, 0)
                gl.gather(ring.left.index(stage), tokens + done, real)
                gl.arrive_after_gathers(full, increment_count=False)
            else:
                gl.tma_load(source, row_box(tile.start, tile.count, 0, done, 0), full, ring.left.index(stage))
            step += 1


@gl.jit
def _weights_box(position: tl.tensor, block: tl.tensor, done: tl.tensor, C: tl.constexpr) -> list:
    if C.gemm == "dx" or C.gemm == "down_backward":
        return [position, 0, 0, done, block * C.columns]
    elif C.interleave is None:
        return [position, 0, 0, block * C.units, done]
    else:
        unit = block * C.units
        return [position, 0, unit // C.interleave, unit % C.interleave, done]


@gl.jit
def _multiply_tiles(own: Group, GROUP: tl.constexpr, C: tl.constexpr) -> None:
    ring, work, epilogue, _, _ = own
    ROW: tl.constexpr = 0 if C.pingpong else GROUP * SLAB  # the group's first in a tile
    depth = tl.cdiv(work.inner, DEPTH)
    moved = 0  # chunks so far, which tells whose turn it is among the staging buffers
    own_tiles = pipeline.count_own(work.row_tiles * work.blocks)
    for index in steps(GROUP if C.pingpong else 0, own_tiles, 2 if C.pingpong else 1):
        tile = _find_tile(work, index)
        top_scale = _scales(work, epilogue, tile, ROW, C)
        bottom_scale = _scales(work, epilogue, tile, SLAB, C)
        if C.gemm == "down_backward":
            _fetch_z(own, tile, ROW, 0, C)
            _fetch_z(own, tile, ROW, 1, C)
        top, bottom = pipeline.multiply(ring, index, index * depth, depth, tile.count - ROW, GROUP, C)
        if C.pingpong and C.gemm != "down_backward":  # rounding now frees half of the registers
            top = _rounded_with_bias(top, 0, top_scale, epilogue, tile, C)
            bottom = _rounded_with_bias(bottom, 0, bottom_scale, epilogue, tile, C)
        for row in steps(ROW, tile.count if C.pingpong else tl.minimum(tile.count, ROW + SLAB), SLAB):
            moved = _finish(top, top_scale, own, tile, row, moved, C)
            if C.pingpong:
                top = bottom
                top_scale = bottom_scale
    gl.tma_store_wait(0)


@gl.jit
def _rows_of_slab(row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """In the layout of what they will be multiplied with."""
    WIDTH: tl.constexpr = C.columns if C.pingpong and C.gemm == "down" else C.chunk
    return row + gl.arange(0, SLAB, gl.SliceLayout(1, gl.MmaLayout([3, 0], [4, 1], [16, WIDTH, 16])))


@gl.jit
def _rounded_with_bias(
    values: tl.tensor, FIRST: tl.constexpr, scale: tl.tensor, epilogue: Epilogue, tile: Tile, C: tl.constexpr
) -> tl.tensor:
    """For a slab's columns from FIRST on. Z is rounded before the activation, so that backward finds the same A."""
    WIDTH: tl.constexpr = values.shape[1]
    if epilogue.bias.base is not None:
        lanes = FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, gl.MmaLayout([3, 0], [4, 1], [16, WIDTH, 16])))
        columns, real = block_columns(lanes, tile.block, epilogue.width, C)
        bias = load_bias(epilogue.bias, tile.expert, columns, real)[None, :]
        if C.gemm == "down":
            values += scale * bias
        else:
            values += bias
    return rounded_to(values, epilogue.out.dtype)


@gl.jit
def _rounded_chunk(
    slab: tl.tensor, INDEX: tl.constexpr, scale: tl.tensor, epilogue: Epilogue, tile: Tile, C: tl.constexpr
) -> tl.tensor:
    """A cooperative slab is too wide to have all its biases in registers, so it gets them chunk by chunk."""
    values = pipeline.chunk_of(slab, INDEX, C.chunk)
    if not C.pingpong:
        values = _rounded_with_bias(values, INDEX * C.chunk, scale, epilogue, tile, C)
    return values


@gl.jit
def _scales(work: Work, epilogue: Epilogue, tile: Tile, row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The routing weights of a slab's rows. The compiler drops the loads where they go unused."""
    rows = tile.start + tl.minimum(_rows_of_slab(row, C), tile.count - 1)
    return tl.load(epilogue.scales + tl.load(work.row_to_slot + rows))[:, None]


@gl.jit
def _finish(
    slab: tl.tensor, scale: tl.tensor, own: Group, tile: Tile, row: tl.tensor, moved: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    if C.gemm == "up":
        return _finish_up(slab, scale, own, tile, row, moved, C)
    elif C.gemm == "down_backward":
        return _finish_down_backward(slab, scale, own, tile, row, moved, C)
    else:
        for INDEX in tl.static_range(C.columns // C.chunk):
            box = row_box(tile.start, tile.count, row, tile.block * C.columns + INDEX * C.chunk, 0)
            values = _rounded_chunk(slab, INDEX, scale, own.epilogue, tile, C)
            moved = pipeline.store_chunk(values, own.epilogue.out, box, own.staging, moved)
        return moved


@gl.jit
def _finish_up(
    slab: tl.tensor, scale: tl.tensor, own: Group, tile: Tile, row: tl.tensor, moved: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """With a gate, the left half of the slab has the gates, and the right half the up values of the same units."""
    _, _, epilogue, staging, _ = own
    CHUNKS: tl.constexpr = C.units // C.chunk
    for INDEX in tl.static_range(CHUNKS):
        unit = (tile.block * CHUNKS + INDEX) * C.chunk
        first = _rounded_chunk(slab, INDEX, scale, epilogue, tile, C)
        second = _rounded_chunk(slab, (C.halves - 1) * CHUNKS + INDEX, scale, epilogue, tile, C)
        if epilogue.z is not None:
            stored = _as_stored(first, second, C)
            for SIDE in tl.static_range(C.halves):
                box = _z_box(tile, row, unit, SIDE, C)
                moved = pipeline.store_chunk(stored[SIDE], epilogue.z, box, staging, moved)
        scaled = rounded_to(activate(first, second, C)[0] * scale, epilogue.out.dtype)
        box = row_box(tile.start, tile.count, row, unit, 0)
        moved = pipeline.store_chunk(scaled, epilogue.out, box, staging, moved)
    return moved


@gl.jit
def _finish_down_backward(
    slab: tl.tensor, scale: tl.tensor, own: Group, tile: Tile, row: tl.tensor, moved: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Chunks take turns in two sets of staging buffers. Z arrives in a set, and dZ and `s ⊙ A` leave from it."""
    _, work, epilogue, staging, z_full = own
    CHUNKS: tl.constexpr = C.columns // C.chunk
    DTYPE: tl.constexpr = epilogue.out.dtype
    ds = gl.zeros([SLAB], tl.float32, gl.SliceLayout(1, gl.MmaLayout([3, 0], [4, 1], [16, C.chunk, 16])))
    for INDEX in tl.static_range(CHUNKS):
        unit = tile.block * C.columns + INDEX * C.chunk
        g = pipeline.chunk_of(slab, INDEX, C.chunk)
        gl.wait(z_full.index(INDEX % 2), (moved + INDEX) // 2 & 1)
        first, second = _read_z(staging, INDEX, g, C)
        a, by_first, by_second = activate(first, second, C)
        ds += tl.sum(g * a, 1)
        dz = _as_stored(rounded_to(g * scale * by_first, DTYPE), rounded_to(g * scale * by_second, DTYPE), C)
        for SIDE in tl.static_range(C.halves):
            pipeline.as_matrix(_z_buffer(staging, INDEX, SIDE, C)).store(dz[SIDE])
        scaled = _z_buffer(staging, INDEX, C.halves, C)
        pipeline.as_matrix(scaled).store(rounded_to(a * scale, DTYPE))
        pipeline.publish()
        for SIDE in tl.static_range(C.halves):
            gl.tma_store(epilogue.dz, _z_box(tile, row, unit, SIDE, C), _z_buffer(staging, INDEX, SIDE, C))
        gl.tma_store(epilogue.out, row_box(tile.start, tile.count, row, unit, 0), scaled)
        if INDEX + 2 < CHUNKS:
            _fetch_z(own, tile, row, INDEX + 2, C)
        elif C.pingpong:
            _fetch_z(own, tile, row + SLAB, INDEX + 2 - CHUNKS, C)
    rows = _rows_of_slab(row, C)
    tl.store(epilogue.ds + (tile.start + rows).to(tl.int64) * work.blocks + tile.block, ds, rows < tile.count)
    return moved + CHUNKS


@gl.jit
def _z_buffer(staging: "Shared", INDEX: tl.constexpr, WHICH: tl.constexpr, C: tl.constexpr) -> Shared:
    return staging.index(INDEX % 2 * (C.halves + 1) + WHICH)


@gl.jit
def _fetch_z(own: Group, tile: Tile, row: tl.tensor, INDEX: tl.constexpr, C: tl.constexpr) -> None:
    """Start to load a chunk of Z, once the stores from its set of buffers have left."""
    if tile.count > row:
        gl.tma_store_wait(0)
        gl.sync()
        full = own.z_full.index(INDEX % 2)
        gl.expect(full, 2 * C.halves * SLAB * C.chunk)
        for SIDE in tl.static_range(C.halves):
            box = _z_box(tile, row, tile.block * C.columns + INDEX * C.chunk, SIDE, C)
            gl.tma_load(own.epilogue.z, box, full, _z_buffer(own.staging, INDEX, SIDE, C))


# A chunk of units has two boxes in Z. They hold its gates and its up values, unless those are interleaved in runs that
# are shorter than a chunk. Then the two boxes are neighbours, and each has half of the units.


@gl.jit
def _z_box(tile: Tile, row: tl.tensor, unit: tl.tensor, SIDE: tl.constexpr, C: tl.constexpr) -> list:
    if C.interleave is None:
        return row_box(tile.start, tile.count, row, unit, SIDE)
    else:
        RUN: tl.constexpr = C.interleave if C.interleave > C.chunk else C.chunk
        return row_box(tile.start, tile.count, row, unit_columns(unit, 0, RUN)[0] + SIDE * RUN, 0)


@gl.jit
def _as_stored(gate: tl.tensor, up: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if C.interleave is None or C.interleave >= C.chunk:
        return gate, up
    else:
        runs = tl.join(gate, up).reshape([SLAB, C.chunk // C.interleave, C.interleave, 2]).permute((0, 1, 3, 2))
        return tl.split(runs.reshape([SLAB, 2, C.chunk]).permute((0, 2, 1)))


@gl.jit
def _read_z(staging: "Shared", INDEX: tl.constexpr, like: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The inverse of `_as_stored`. Each thread reads what it will need, so no value changes threads."""
    like = _as_stored(like, like, C)[0]
    left = gl.load_like(pipeline.as_matrix(_z_buffer(staging, INDEX, 0, C)), like)
    right = gl.load_like(pipeline.as_matrix(_z_buffer(staging, INDEX, C.halves - 1, C)), like)
    if C.interleave is None or C.interleave >= C.chunk:
        return left, right
    else:
        runs = tl.join(left, right).permute((0, 2, 1)).reshape([SLAB, C.chunk // C.interleave, 2, C.interleave])
        gate, up = tl.split(runs.permute((0, 1, 3, 2)).reshape([SLAB, C.chunk, 2]))
        return pipeline.chunk_of(gate, 0, C.chunk), pipeline.chunk_of(up, 0, C.chunk)
