"""Gather dY, multiply by W2, and go back through the routing weights and the activation.

`G = dY·W2` never reaches memory. What does is dZ, `s ⊙ A` for dW2, and each block of columns' share of ds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.operands import Call, shape_of_one
from moekit.kernels.experts.triton.activations import activate, activate_gated, constants
from moekit.kernels.experts.triton.gemm import half, load_bias, times_matrix, unit_columns
from moekit.kernels.experts.triton.plan import Plan, find_tile, launch_over_tiles, tile_rows
from moekit.kernels.experts.triton.stack import Stack, stack_of
from moekit.kernels.experts.triton.tiles import ALL_REGISTERS, HopperTile
from moekit.kernels.launch import cdiv, launch, rounded, steps

_SLOTS = 256  # per program of the last sum


def down_backward(
    call: Call, z: Tensor, dy: Tensor, plan: Plan, needs_g: bool, more_g: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """dZ like `z`, ds [T, k] and `s ⊙ A` [R, F]. Without `needs_g` the GEMM is skipped, and only the last holds.

    `more_g` is an adapter's part of G.
    """
    experts = call.experts
    tile = plan.tiling.down_backward
    hidden, width = shape_of_one(experts.weight2)
    blocks = cdiv(width, tile.columns)
    dz = z.new_empty(z.shape if needs_g else 0)
    scaled = z.new_empty(z.shape[0], width)
    ds_parts = call.weights.new_empty(z.shape[0], blocks)
    weight2 = stack_of(experts.weight2 if needs_g else None, dy.dtype, transposed=True)
    row_to_slot = plan.permutation.row_to_slot
    k = call.weights.shape[1]
    if isinstance(tile, HopperTile):
        from moekit.kernels.experts.triton.hopper import row_gemms

        row_gemms.down_backward(call, z, dy, plan, tile, weight2, dz, ds_parts, scaled)
        if experts.bias2 is not None:
            bias2 = stack_of(experts.bias2, dy.dtype)
            launch_over_tiles(
                _add_bias_share, plan, 1, dy, bias2, ds_parts, row_to_slot, hidden, blocks, K=k, ROWS=tile.rows
            )
        return dz, _sum_by_slot(ds_parts, plan), scaled
    if more_g is not None:
        tile = tile._replace(registers=ALL_REGISTERS)
    launch_over_tiles(
        _down_backward,
        plan,
        blocks,
        dy,
        z,
        call.weights,
        weight2,
        stack_of(experts.bias2, dy.dtype),
        more_g,
        dz,
        ds_parts,
        scaled,
        row_to_slot,
        hidden,
        width,
        K=k,
        EVEN=hidden % tile.inner == 0,
        **constants(call.activation),
        **tile.options(dy.dtype),
    )
    return dz, _sum_by_slot(ds_parts, plan) if needs_g else torch.zeros_like(call.weights), scaled


def _sum_by_slot(parts: Tensor, plan: Plan) -> Tensor:
    """[R, blocks] -> [T, k], with zeros for the unused slots."""
    slot_to_row = plan.permutation.slot_to_row
    out = parts.new_empty(slot_to_row.shape)
    launch(_sum_parts, cdiv(out.numel(), _SLOTS), out, parts, slot_to_row, out.numel(), parts.shape[1], SLOTS=_SLOTS)
    return out


def down_backward_in_torch(
    call: Call, z: Tensor, dy: Tensor, plan: Plan, needs_g: bool, more_g: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    _, weight2, _, bias2 = call.experts
    permutation = plan.permutation
    gathered = dy[permutation.row_to_token()].double()
    scale = call.row_scale()
    a, pullback = call.activation.with_pullback(z.double())
    g = a.new_zeros(a.shape)
    ds = a.new_zeros(call.weights.numel())
    for expert, rows in enumerate(permutation.group_rows() if needs_g else []):
        g[rows] = gathered[rows] @ weight2[expert].double() + (0 if more_g is None else more_g[rows])
        from_bias = 0 if bias2 is None else gathered[rows] @ bias2[expert].double()
        ds[permutation.row_to_slot[rows]] = (g[rows] * a[rows]).sum(1) + from_bias
    dz = pullback(g * scale).to(z.dtype) if needs_g else z.new_empty(0)
    return dz, ds.view(call.weights.shape).float(), (a * scale).to(z.dtype)


@triton.jit
def _down_backward(
    table: tl.tensor,
    dy: tl.tensor,
    z: tl.tensor,
    weights: tl.tensor,
    weight2: Stack,
    bias2: Stack,
    more_g: "tl.tensor | None",
    dz_out: tl.tensor,
    ds_parts: tl.tensor,
    scaled_out: tl.tensor,
    row_to_slot: tl.tensor,
    hidden: tl.tensor,
    width: tl.tensor,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
    TANH_CLAMP: tl.constexpr,
    TANH_CLAMP_UP: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, COLUMNS)
    expert, start, count, block = find_tile(table, blocks)
    if count > 0:
        rows, real_rows = tile_rows(start, count, ROWS)
        slots = tl.load(row_to_slot + rows).to(tl.int64)
        tokens = dy + slots // K * hidden
        if weight2.base is not None:
            product = times_matrix(tokens, weight2, expert, block, width, hidden, 1, COLUMNS, INNER, EVEN, PRECISION)

        scale = tl.load(weights + slots)[:, None]
        ds = tl.zeros([ROWS], tl.float32)
        for part in tl.static_range(4):  # all of Z's tile would not fit in the registers beside the product
            units = block * COLUMNS + part * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
            real = real_rows[:, None] & (units < width)
            gates, to_up = unit_columns(units, width, INTERLEAVE)
            in_z = rows[:, None] * (HALVES * width) + gates
            first = tl.load(z + in_z, real, other=0).to(tl.float32)
            if HALVES == 2:
                up = tl.load(z + in_z + to_up, real, other=0).to(tl.float32)
                a, slope, by_up = activate_gated(first, up, ACTIVATION, CLAMP, OFFSET, TANH_CLAMP, TANH_CLAMP_UP)
            else:
                a, slope = activate(first, ACTIVATION, TANH_CLAMP)
            tl.store(scaled_out + rows[:, None] * width + units, rounded(a * scale, z), real)
            if weight2.base is not None:
                g = half(half(product, part // 2), part % 2)
                if more_g is not None:
                    g += tl.load(more_g + rows[:, None] * width + units, real, other=0).to(tl.float32)
                ds += tl.sum(g * a, 1)
                tl.store(dz_out + in_z, rounded(g * scale * slope, z), real)
                if HALVES == 2:
                    tl.store(dz_out + in_z + to_up, rounded(g * scale * by_up, z), real)

        if weight2.base is not None:
            if bias2.base is not None:
                ds += _times_bias(tokens, bias2, expert, block, blocks, hidden, INNER)
            tl.store(ds_parts + rows * blocks + block, ds, real_rows)


@triton.jit
def _times_bias(
    tokens: tl.tensor,
    bias: Stack,
    expert: tl.tensor,
    block: tl.tensor,
    blocks: tl.tensor,
    hidden: tl.tensor,
    INNER: tl.constexpr,
) -> tl.tensor:
    """A share of `dY·b2`. The programs of one row tile take turns along the hidden size."""
    total = tl.zeros(tokens.shape, tl.float32)
    for first in steps(block * INNER, hidden, blocks * INNER):
        columns = first + tl.arange(0, INNER)
        dy = tl.load(tokens[:, None] + columns[None, :], columns[None, :] < hidden, other=0).to(tl.float32)
        total += tl.sum(dy * load_bias(bias, expert, columns, columns < hidden)[None, :], 1)
    return total


@triton.jit(do_not_specialize=["blocks"])
def _add_bias_share(
    table: tl.tensor,
    dy: tl.tensor,
    bias2: Stack,
    ds_parts: tl.tensor,
    row_to_slot: tl.tensor,
    hidden: tl.tensor,
    blocks: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Add `dY·b2` to each row's first part of ds. Hopper's GEMM never has dY in its registers, and leaves this out."""
    expert, start, count, _ = find_tile(table, 1)
    if count > 0:
        rows, real_rows = tile_rows(start, count, ROWS)
        tokens = dy + tl.load(row_to_slot + rows).to(tl.int64) // K * hidden
        parts = ds_parts + rows * blocks
        tl.store(parts, tl.load(parts) + _times_bias(tokens, bias2, expert, 0, 1, hidden, 32), real_rows)


@triton.jit(do_not_specialize=["num_slots", "blocks"])
def _sum_parts(
    out: tl.tensor,
    parts: tl.tensor,
    slot_to_row: tl.tensor,
    num_slots: tl.tensor,
    blocks: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    slots = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    rows = tl.load(slot_to_row + slots, slots < num_slots, other=-1).to(tl.int64)
    total = tl.zeros([SLOTS], tl.float32)
    for block in steps(0, blocks):
        total += tl.load(parts + rows * blocks + block, rows >= 0, other=0)
    tl.store(out + slots, total, slots < num_slots)
