"""Sorted rows times their experts' matrices, back to the hidden size: the down projection, and dX.

The rows are stored where they are and summed by another kernel, since a scatter here would need atomics.
"""

import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.operands import PerExpert
from moekit.kernels.triton.gemm import times_matrix
from moekit.kernels.triton.plan import Plan, find_tile, tile_rows
from moekit.kernels.triton.portable import launch, rounded
from moekit.kernels.triton.stack import Stack, load_bias, stack_of


def project(
    rows: Tensor, matrices: PerExpert, transposed: bool, bias: PerExpert | None, weights: Tensor, plan: Plan
) -> Tensor:
    """`rows·Mᵀ + s ⊙ bias` [R, H], where M is an expert's matrix, or with `transposed` its transpose."""
    tile = plan.tiling.project
    hidden = matrices[0].shape[int(transposed)]
    width = rows.shape[1]
    out = rows.new_empty(len(rows), hidden)
    launch(
        _project,
        len(plan.table) * triton.cdiv(hidden, tile.columns),
        rows,
        stack_of(matrices, rows.dtype, transposed),
        stack_of(bias, rows.dtype),
        weights,
        out,
        plan.table,
        plan.permutation.row_to_slot,
        hidden,
        width,
        EVEN=width % tile.inner == 0,
        **tile.options(rows),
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
    source: tl.tensor,
    matrices: Stack,
    bias: Stack,
    weights: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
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
    if count == 0:
        return
    rows, real_rows = tile_rows(start, count, ROWS)
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    real_columns = columns < hidden

    total = times_matrix(source + rows * width, matrices, expert, columns, real_columns, width, INNER, EVEN, PRECISION)
    if bias.base is not None:
        scale = tl.load(weights + tl.load(row_to_slot + rows))
        total += scale[:, None] * load_bias(bias, expert, columns, real_columns)[None, :]
    out += rows[:, None] * hidden + columns[None, :]
    tl.store(out, rounded(total, source), real_rows[:, None] & real_columns[None, :])
