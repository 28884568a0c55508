"""The inner loop of the GEMMs that multiply a tile of rows by one expert's matrix."""

import triton
import triton.language as tl

from moekit.kernels.triton.portable import dot, steps
from moekit.kernels.triton.stack import Stack, expert_rows


@triton.jit
def times_matrix(
    row_starts: tl.tensor,
    matrices: Stack,
    expert: tl.tensor,
    columns: tl.tensor,
    real_columns: tl.tensor,
    inner_size: tl.tensor,
    INNER: tl.constexpr,
    EVEN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`rows · matrices[expert][columns]ᵀ` in fp32, for the contiguous rows that `row_starts` points at.

    EVEN says that INNER divides `inner_size`, and lets the compiler drop that mask.
    """
    inner = tl.arange(0, INNER)
    left = row_starts[:, None] + inner[None, :]
    right = expert_rows(matrices, expert, columns)[None, :] + inner.to(tl.int64)[:, None] * matrices.column_stride
    total = tl.zeros([row_starts.shape[0], columns.shape[0]], tl.float32)
    for done in steps(0, inner_size, INNER):
        real = (inner < inner_size - done) | EVEN
        rows = tl.load(left, real[None, :], other=0)
        matrix = tl.load(right, real[:, None] & real_columns[None, :], other=0)
        total = dot(rows, matrix, total, PRECISION)
        left += INNER
        right += INNER * tl.cast(matrices.column_stride, tl.int64)
    return total


@triton.jit
def half(tile: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """The left or the right half of a tile's columns."""
    left, right = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
    return right if WHICH else left
