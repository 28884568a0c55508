"""A dense GEMM whose tile does not depend on the number of rows: `batch_invariant_mode`'s, in place of cuBLAS's."""

import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.triton import tiles
from moekit.kernels.experts.triton.choice import fixed_tiling
from moekit.kernels.experts.triton.gemm import block_columns, times_matrix
from moekit.kernels.experts.triton.plan import tile_rows
from moekit.kernels.experts.triton.stack import Stack, is_aligned, stack_of
from moekit.kernels.launch import cdiv, launch, rounded


def multiply(left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
    """[T, K] and [K, N] -> `out` [T, N], which is contiguous and may be in fp32."""
    count, inner = left.shape
    width = out.shape[1]
    matrices = right.T[None]
    is_wide = inner % 16 == 0 and width % 16 == 0 and is_aligned(matrices)
    tile = (fixed_tiling(left.device, left.dtype) if is_wide else tiles.UNALIGNED).down
    assert isinstance(tile, tiles.Tile)
    launch(
        _multiply,
        cdiv(count, tile.rows) * cdiv(width, tile.columns),
        left.contiguous(),
        stack_of(matrices, left.dtype),
        out,
        count,
        width,
        inner,
        EVEN=inner % tile.inner == 0,
        **tile.options(left.dtype),
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _multiply(
    left: tl.tensor,
    matrices: Stack,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, COLUMNS)
    block = tl.program_id(0) % blocks
    start = (tl.program_id(0) // blocks).to(tl.int64) * ROWS
    rows, real_rows = tile_rows(start, count - start, ROWS)
    only = tl.zeros([], tl.int32)
    total = times_matrix(left + rows * inner, matrices, only, block, width, inner, 1, COLUMNS, INNER, EVEN, PRECISION)
    columns, real_columns = block_columns(block, width, COLUMNS, 1)
    targets = out + (rows[:, None] * width + columns[None, :])
    tl.store(targets, rounded(total, out), real_rows[:, None] & real_columns[None, :])
