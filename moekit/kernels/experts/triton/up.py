"""Gather, the first GEMM and the activation: `Z = X·W1ᵀ + b1`, and `s ⊙ act(Z)`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.operands import Call, shape_of_one
from moekit.kernels.experts.triton.activations import activate
from moekit.kernels.experts.triton.gemm import (
    RowGemm,
    block_columns,
    half,
    launch_row_gemm,
    load_bias,
    times_matrix,
    unit_columns,
)
from moekit.kernels.experts.triton.plan import Plan, find_tile, tile_rows
from moekit.kernels.experts.triton.stack import Stack, stack_of
from moekit.kernels.launch import rounded


def up(call: Call, plan: Plan, keep_z: bool, more_z: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Z [R, 2F or F], which has no rows unless `keep_z`, and `s ⊙ A` [R, F]. `more_z` is an adapter's part of Z."""
    x = call.x
    weight1, weight2, bias1, _ = call.experts
    row_to_slot = plan.permutation.row_to_slot
    hidden, width = shape_of_one(weight2)
    z = x.new_empty(row_to_slot.numel() if keep_z else 0, 2 * width if call.activation.gated else width)
    scaled = x.new_empty(row_to_slot.numel(), width)
    op = RowGemm(scaled, x, width, hidden, row_to_slot, call.weights, more_z, z if keep_z else None)
    launch_row_gemm(_up, "up", plan, op, stack_of(weight1, x.dtype), stack_of(bias1, x.dtype), call)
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
def _up(op: RowGemm, matrices: Stack, bias: Stack, table: tl.tensor, C: tl.constexpr) -> None:
    expert, start, count, block = find_tile(table, tl.cdiv(op.width, C.units))
    if count > 0:
        rows, real_rows = tile_rows(start, count, C.rows)
        slots = tl.load(op.row_to_slot + rows)
        z = times_matrix(op.source + (slots // C.k).to(tl.int64) * op.inner, op, matrices, expert, block, C)
        columns, real_columns = block_columns(tl.arange(0, C.columns), block, op.width, C)
        if bias.base is not None:
            z += load_bias(bias, expert, columns, real_columns)[None, :]
        if op.more is not None:
            places = op.more + (rows[:, None] * (C.halves * op.width) + columns[None, :])
            z += tl.load(places, real_rows[:, None] & real_columns[None, :], other=0).to(tl.float32)
        z = rounded(z, op.out)  # before the activation, so that backward recomputes the same A

        for side in tl.static_range(2 // C.halves):  # a whole tile of A would not fit in the registers
            units = block * C.units + side * (C.columns // 2) + tl.arange(0, C.columns // 2)[None, :]
            real = real_rows[:, None] & (units < op.width)
            first = half(z, side)
            second = half(z, 1) if C.halves == 2 else first
            if op.z is not None:
                gates, to_up = unit_columns(units, op.width, C.interleave)
                in_z = op.z + (rows[:, None] * (C.halves * op.width) + gates)
                tl.store(in_z, first, real)
                if C.halves == 2:
                    tl.store(in_z + to_up, second, real)
            a = activate(first, second, C)[0]
            scale = tl.load(op.scales + slots)[:, None]
            tl.store(op.out + rows[:, None] * op.width + units, rounded(a * scale, op.out), real)
