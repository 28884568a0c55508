"""Sorted rows times their experts' matrices, back to the hidden size: the down projection, and dX.

The rows are stored where they are and summed by another kernel, since a scatter here would need atomics.
`batch_invariant_mode`'s dense GEMM is the same product with one matrix.
"""

import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.operands import PerExpert, shape_of_one
from moekit.kernels.experts.triton import tiles
from moekit.kernels.experts.triton.gemm import (
    RowGemm,
    block_columns,
    gemm_constants,
    launch_row_gemm,
    load_bias,
    times_matrix,
)
from moekit.kernels.experts.triton.plan import Plan, find_tile, tile_rows
from moekit.kernels.experts.triton.stack import Stack, is_aligned, stack_of
from moekit.kernels.launch import cdiv, launch, rounded


def project(
    rows: Tensor, matrices: PerExpert, transposed: bool, bias: PerExpert | None, weights: Tensor, plan: Plan
) -> Tensor:
    """`rows·Mᵀ + s ⊙ bias` [R, H], where M is an expert's matrix, or with `transposed` its transpose."""
    hidden = shape_of_one(matrices)[int(transposed)]
    out = rows.new_empty(rows.shape[0], hidden)
    op = RowGemm(out, rows, hidden, rows.shape[1], plan.permutation.row_to_slot, weights)
    stack = stack_of(matrices, rows.dtype, transposed)
    launch_row_gemm(_project, "dx" if transposed else "down", plan, op, stack, stack_of(bias, rows.dtype))
    return out


def project_in_torch(
    rows: Tensor, matrices: PerExpert, transposed: bool, bias: PerExpert | None, weights: Tensor, plan: Plan
) -> Tensor:
    out = rows.new_zeros(len(rows), matrices[0].shape[int(transposed)])
    scale = weights.flatten()[plan.permutation.row_to_slot, None].double()
    for expert, own in enumerate(plan.permutation.group_rows()):
        product = rows[own].double() @ (matrices[expert] if transposed else matrices[expert].T).double()
        out[own] = product if bias is None else product + scale[own] * bias[expert]
    return out


def multiply(left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
    """[T, K] and [K, N] -> `out` [T, N], which is contiguous and may be in fp32. The tile does not depend on T."""
    count, inner = left.shape
    width = out.shape[1]
    matrices = right.T[None]
    is_wide = inner % 16 == 0 and width % 16 == 0 and is_aligned(matrices)
    tile = (tiles.fixed_tiling(left.device, left.dtype) if is_wide else tiles.UNALIGNED).down
    assert isinstance(tile, tiles.Tile)
    operands = RowGemm(out, left.contiguous(), width, inner), stack_of(matrices, left.dtype)
    settings = gemm_constants(tile, even=inner % tile.inner == 0, precision=tiles.precision(left.dtype))
    launch(_multiply, cdiv(count, tile.rows) * cdiv(width, tile.columns), *operands, count, settings, **tile.options())
    return out


@triton.jit
def _project(op: RowGemm, matrices: Stack, bias: Stack, table: tl.tensor, C: tl.constexpr) -> None:
    expert, start, count, block = find_tile(table, tl.cdiv(op.width, C.columns))
    if count > 0:
        rows, real_rows = tile_rows(start, count, C.rows)
        total = times_matrix(op.source + rows * op.inner, op, matrices, expert, block, C)
        columns, real_columns = block_columns(tl.arange(0, C.columns), block, op.width, C)
        if bias.base is not None:
            scale = tl.load(op.scales + tl.load(op.row_to_slot + rows))
            total += scale[:, None] * load_bias(bias, expert, columns, real_columns)[None, :]
        targets = op.out + (rows[:, None] * op.width + columns[None, :])
        tl.store(targets, rounded(total, op.out), real_rows[:, None] & real_columns[None, :])


@triton.jit(do_not_specialize=["count"])
def _multiply(op: RowGemm, matrices: Stack, count: tl.tensor, C: tl.constexpr) -> None:
    blocks = tl.cdiv(op.width, C.columns)
    block = tl.program_id(0) % blocks
    start = (tl.program_id(0) // blocks).to(tl.int64) * C.rows
    rows, real_rows = tile_rows(start, count - start, C.rows)
    total = times_matrix(op.source + rows * op.inner, op, matrices, tl.zeros([], tl.int32), block, C)
    columns, real_columns = block_columns(tl.arange(0, C.columns), block, op.width, C)
    targets = op.out + (rows[:, None] * op.width + columns[None, :])
    tl.store(targets, rounded(total, op.out), real_rows[:, None] & real_columns[None, :])
