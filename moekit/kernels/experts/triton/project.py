"""Sorted rows times their experts' matrices, back to the hidden size: the down projection, and dX.

The rows are stored where they are and summed by another kernel, since a scatter here would need atomics.
"""

import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.operands import PerExpert, shape_of_one
from moekit.kernels.experts.triton.gemm import block_columns, load_bias, times_matrix
from moekit.kernels.experts.triton.plan import Plan, find_tile, launch_over_tiles, tile_rows
from moekit.kernels.experts.triton.stack import Stack, stack_of
from moekit.kernels.experts.triton.tiles import HopperTile
from moekit.kernels.launch import cdiv, rounded


def project(
    rows: Tensor, matrices: PerExpert, transposed: bool, bias: PerExpert | None, weights: Tensor, plan: Plan
) -> Tensor:
    """`rows·Mᵀ + s ⊙ bias` [R, H], where M is an expert's matrix, or with `transposed` its transpose."""
    tile = plan.tiling.dx if transposed else plan.tiling.down
    hidden = shape_of_one(matrices)[int(transposed)]
    width = rows.shape[1]
    out = rows.new_empty(rows.shape[0], hidden)
    stack = stack_of(matrices, rows.dtype, transposed)
    biases = stack_of(bias, rows.dtype)
    if isinstance(tile, HopperTile):
        from moekit.kernels.experts.triton.hopper import row_gemms

        row_gemms.project(rows, stack, transposed, biases, weights, plan, tile, out)
        return out
    launch_over_tiles(
        _project,
        plan,
        cdiv(hidden, tile.columns),
        rows,
        stack,
        biases,
        weights,
        out,
        plan.permutation.row_to_slot,
        hidden,
        width,
        EVEN=width % tile.inner == 0,
        **tile.options(rows.dtype),
    )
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


@triton.jit
def _project(
    table: tl.tensor,
    source: tl.tensor,
    matrices: Stack,
    bias: Stack,
    weights: tl.tensor,
    out: tl.tensor,
    row_to_slot: tl.tensor,
    hidden: tl.tensor,
    width: tl.tensor,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    expert, start, count, block = find_tile(table, tl.cdiv(hidden, COLUMNS))
    if count > 0:
        rows, real_rows = tile_rows(start, count, ROWS)
        total = times_matrix(
            source + rows * width, matrices, expert, block, hidden, width, 1, COLUMNS, INNER, EVEN, PRECISION
        )
        columns, real_columns = block_columns(block, hidden, COLUMNS, 1)
        if bias.base is not None:
            scale = tl.load(weights + tl.load(row_to_slot + rows))
            total += scale[:, None] * load_bias(bias, expert, columns, real_columns)[None, :]
        targets = out + (rows[:, None] * hidden + columns[None, :])
        tl.store(targets, rounded(total, source), real_rows[:, None] & real_columns[None, :])
