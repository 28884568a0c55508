"""Gather dY, multiply by W2, and go back through the routing weights and the activation.

`G = dY·W2` never reaches memory. What does is dZ, `s ⊙ A` for dW2, and each block of columns' share of ds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.operands import Call, shape_of_one
from moekit.kernels.experts.triton.activations import activate
from moekit.kernels.experts.triton.gemm import RowGemm, half, launch_row_gemm, load_bias, times_matrix, unit_columns
from moekit.kernels.experts.triton.plan import Plan, find_tile, tile_rows
from moekit.kernels.experts.triton.stack import Stack, stack_of
from moekit.kernels.experts.triton.tiles import HopperTile
from moekit.kernels.launch import cdiv, constants, launch, rounded, steps

_SLOTS = tl.constexpr(256)  # per program of the last sum


def down_backward(
    call: Call, z: Tensor, dy: Tensor, plan: Plan, needs_g: bool, more_g: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """dZ like `z`, ds [T, k] and `s ⊙ A` [R, F]. Without `needs_g` the GEMM is skipped, and only the last holds.

    `more_g` is an adapter's part of G.
    """
    _, weight2, _, bias2 = call.experts
    row_to_slot, slot_to_row, _ = plan.permutation
    hidden, width = shape_of_one(weight2)
    tile = plan.tiling.down_backward
    blocks = cdiv(width, tile.columns)
    dz = z.new_empty(z.shape if needs_g else 0)
    scaled = z.new_empty(z.shape[0], width)
    parts = call.weights.new_empty(z.shape[0], blocks)
    matrices = stack_of(weight2 if needs_g else None, dy.dtype, transposed=True)
    bias = stack_of(bias2, dy.dtype)
    op = RowGemm(scaled, dy, width, hidden, row_to_slot, call.weights, more_g, z, dz, parts)
    launch_row_gemm(_down_backward, "down_backward", plan, op, matrices, bias, call)
    if not needs_g:
        return dz, torch.zeros_like(call.weights), scaled
    if isinstance(tile, HopperTile) and bias2 is not None:
        sizes = constants(k=slot_to_row.shape[1], rows=tile.rows, inner=32)
        launch(_add_bias_share, plan.table.shape[0], op, bias, plan.table, blocks, sizes)
    ds = parts.new_empty(slot_to_row.shape)
    launch(_sum_parts, cdiv(ds.numel(), _SLOTS.value), ds, parts, slot_to_row, ds.numel(), blocks)
    return dz, ds, scaled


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
def _down_backward(op: RowGemm, matrices: Stack, bias: Stack, table: tl.tensor, C: tl.constexpr) -> None:
    blocks = tl.cdiv(op.width, C.columns)
    expert, start, count, block = find_tile(table, blocks)
    if count > 0:
        rows, real_rows = tile_rows(start, count, C.rows)
        slots = tl.load(op.row_to_slot + rows).to(tl.int64)
        tokens = op.source + slots // C.k * op.inner
        if matrices.base is not None:
            product = times_matrix(tokens, op, matrices, expert, block, C)

        scale = tl.load(op.scales + slots)[:, None]
        ds = tl.zeros([C.rows], tl.float32)
        for part in tl.static_range(4):  # all of Z's tile would not fit in the registers beside the product
            units = block * C.columns + part * (C.columns // 4) + tl.arange(0, C.columns // 4)[None, :]
            real = real_rows[:, None] & (units < op.width)
            gates, to_up = unit_columns(units, op.width, C.interleave)
            in_z = rows[:, None] * (C.halves * op.width) + gates
            first = tl.load(op.z + in_z, real, other=0).to(tl.float32)
            second = tl.load(op.z + in_z + to_up, real, other=0) if C.halves == 2 else first
            a, slope, by_up = activate(first, second, C)
            tl.store(op.out + rows[:, None] * op.width + units, rounded(a * scale, op.out), real)
            if matrices.base is not None:
                g = half(half(product, part // 2), part % 2)
                if op.more is not None:
                    g += tl.load(op.more + rows[:, None] * op.width + units, real, other=0).to(tl.float32)
                ds += tl.sum(g * a, 1)
                tl.store(op.dz + in_z, rounded(g * scale * slope, op.dz), real)
                if C.halves == 2:
                    tl.store(op.dz + in_z + to_up, rounded(g * scale * by_up, op.dz), real)

        if matrices.base is not None:
            if bias.base is not None:
                ds += _times_bias(tokens, op, bias, expert, block, blocks, C)
            tl.store(op.ds + rows * blocks + block, ds, real_rows)


@triton.jit
def _times_bias(
    tokens: tl.tensor, op: RowGemm, bias: Stack, expert: tl.tensor, block: tl.tensor, blocks: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """A share of `dY·b2`. The programs of one row tile take turns along the hidden size."""
    total = tl.zeros(tokens.shape, tl.float32)
    for first in steps(block * C.inner, op.inner, blocks * C.inner):
        columns = first + tl.arange(0, C.inner)
        dy = tl.load(tokens[:, None] + columns[None, :], columns[None, :] < op.inner, other=0).to(tl.float32)
        total += tl.sum(dy * load_bias(bias, expert, columns, columns < op.inner)[None, :], 1)
    return total


@triton.jit(do_not_specialize=["blocks"])
def _add_bias_share(op: RowGemm, bias: Stack, table: tl.tensor, blocks: tl.tensor, C: tl.constexpr) -> None:
    """Add `dY·b2` to each row's first part of ds. Hopper's GEMM never has dY in its registers, and leaves this out."""
    expert, start, count, _ = find_tile(table, 1)
    if count > 0:
        rows, real_rows = tile_rows(start, count, C.rows)
        tokens = op.source + tl.load(op.row_to_slot + rows).to(tl.int64) // C.k * op.inner
        parts = op.ds + rows * blocks
        tl.store(parts, tl.load(parts) + _times_bias(tokens, op, bias, expert, 0, 1, C), real_rows)


@triton.jit(do_not_specialize=["num_slots", "blocks"])
def _sum_parts(
    out: tl.tensor, parts: tl.tensor, slot_to_row: tl.tensor, num_slots: tl.tensor, blocks: tl.tensor
) -> None:
    """[R, blocks] -> [T, k], with zeros for the unused slots."""
    slots = tl.program_id(0).to(tl.int64) * _SLOTS + tl.arange(0, _SLOTS)
    rows = tl.load(slot_to_row + slots, slots < num_slots, other=-1).to(tl.int64)
    total = tl.zeros([_SLOTS], tl.float32)
    for block in steps(0, blocks):
        total += tl.load(parts + rows * blocks + block, rows >= 0, other=0)
    tl.store(out + slots, total, slots < num_slots)
