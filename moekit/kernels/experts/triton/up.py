"""Gather, the first GEMM and the activation: `Z = X·W1ᵀ + b1`, and `s ⊙ act(Z)`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.operands import Call, shape_of_one
from moekit.kernels.experts.triton.activations import activate, activate_gated, constants
from moekit.kernels.experts.triton.gemm import block_columns, half, load_bias, times_matrix, unit_columns
from moekit.kernels.experts.triton.plan import Plan, find_tile, launch_over_tiles, tile_rows
from moekit.kernels.experts.triton.stack import Stack, stack_of
from moekit.kernels.experts.triton.tiles import ALL_REGISTERS, HopperTile
from moekit.kernels.launch import cdiv, rounded


def up(call: Call, plan: Plan, keep_z: bool, more_z: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Z [R, 2F or F], which has no rows unless `keep_z`, and `s ⊙ A` [R, F]. `more_z` is an adapter's part of Z."""
    x = call.x
    experts = call.experts
    tile = plan.tiling.up
    row_to_slot = plan.permutation.row_to_slot
    hidden, width = shape_of_one(experts.weight2)
    halves = 2 if call.activation.gated else 1
    z = x.new_empty(row_to_slot.numel() if keep_z else 0, halves * width)
    scaled = x.new_empty(row_to_slot.numel(), width)
    weight1 = stack_of(experts.weight1, x.dtype)
    bias1 = stack_of(experts.bias1, x.dtype)
    if isinstance(tile, HopperTile):
        from moekit.kernels.experts.triton.hopper import row_gemms

        row_gemms.up(call, plan, tile, weight1, bias1, z if keep_z else None, scaled)
        return z, scaled
    # These hold more values for a tile, which would spill from half an SM.
    if not call.activation.gated or call.activation.key == "tanh_gelu" or more_z is not None:
        tile = tile._replace(registers=ALL_REGISTERS)
    launch_over_tiles(
        _up,
        plan,
        cdiv(halves * width, tile.columns),
        x,
        call.weights,
        weight1,
        bias1,
        more_z,
        z if keep_z else None,
        scaled,
        row_to_slot,
        hidden,
        width,
        K=call.weights.shape[1],
        EVEN=hidden % tile.inner == 0,
        **constants(call.activation),
        **tile.options(x.dtype),
    )
    return z, scaled


def up_in_torch(call: Call, plan: Plan, keep_z: bool, more_z: Tensor | None = None) -> tuple[Tensor, Tensor]:
    x = call.x
    weight1, _, bias1, _ = call.experts
    permutation = plan.permutation
    gathered = x[permutation.row_to_token()].double()
    z = x.new_zeros(len(gathered), len(weight1[0]))
    for expert, rows in enumerate(permutation.group_rows()):
        bias = None if bias1 is None else bias1[expert].double()
        product = torch.nn.functional.linear(gathered[rows], weight1[expert].double(), bias)
        z[rows] = product if more_z is None else product + more_z[rows]
    return z if keep_z else z[:0], (call.activation(z) * call.row_scale()).to(x.dtype)


@triton.jit
def _up(
    table: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    weight1: Stack,
    bias1: Stack,
    more_z: "tl.tensor | None",
    z_out: "tl.tensor | None",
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
    UNITS: tl.constexpr = COLUMNS // HALVES  # of A. With a gate, one product holds their gate and up columns
    expert, start, count, block = find_tile(table, tl.cdiv(width, UNITS))
    if count > 0:
        rows, real_rows = tile_rows(start, count, ROWS)
        slots = tl.load(row_to_slot + rows)
        tokens = x + (slots // K).to(tl.int64) * hidden
        z = times_matrix(
            tokens, weight1, expert, block, width, hidden, HALVES, COLUMNS, INNER, EVEN, PRECISION, INTERLEAVE
        )
        if bias1.base is not None:
            columns, real_columns = block_columns(block, width, COLUMNS, HALVES, INTERLEAVE)
            z += load_bias(bias1, expert, columns, real_columns)[None, :]
        if more_z is not None:
            columns, real_columns = block_columns(block, width, COLUMNS, HALVES, INTERLEAVE)
            places = more_z + (rows[:, None] * (HALVES * width) + columns[None, :])
            z += tl.load(places, real_rows[:, None] & real_columns[None, :], other=0).to(tl.float32)
        z = rounded(z, x)  # before the activation, so that backward recomputes the same A

        for side in tl.static_range(2 // HALVES):  # a whole tile of A would not fit in the registers
            units = block * UNITS + side * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
            real = real_rows[:, None] & (units < width)
            first = half(z, side)
            if HALVES == 2:
                up = half(z, 1)
            if z_out is not None:
                gates, to_up = unit_columns(units, width, INTERLEAVE)
                in_z = z_out + (rows[:, None] * (HALVES * width) + gates)
                tl.store(in_z, first, real)
                if HALVES == 2:
                    tl.store(in_z + to_up, up, real)
            if HALVES == 2:
                a = activate_gated(
                    first.to(tl.float32), up.to(tl.float32), ACTIVATION, CLAMP, OFFSET, TANH_CLAMP, TANH_CLAMP_UP
                )[0]
            else:
                a = activate(first.to(tl.float32), ACTIVATION, TANH_CLAMP)[0]
            scale = tl.load(weights + slots)[:, None]
            tl.store(scaled_out + rows[:, None] * width + units, rounded(a * scale, x), real)
