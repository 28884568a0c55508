"""What the GEMMs' kernels share: finding an expert's tensors, and the loop that multiplies a tile of rows by one."""

import triton
import triton.language as tl

from moekit.kernels.experts.triton.stack import Stack
from moekit.kernels.launch import dot, steps


@triton.jit
def expert_position(table: "tl.tensor | None", expert: tl.tensor) -> tl.tensor:
    """In steps from a `Stack`'s base, given its `table`."""
    if table is None:
        return expert.to(tl.int64)
    else:
        return tl.load(table + expert)


@triton.jit
def expert_rows(stack: Stack, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Pointers to the starts of some `rows` of one expert's matrix, or to those elements of its bias."""
    return stack.base + expert_position(stack.table, expert) * stack.step + rows.to(tl.int64) * stack.row_stride


@triton.jit
def load_bias(bias: Stack, expert: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(expert_rows(bias, expert, columns), mask, other=0).to(tl.float32)


@triton.jit
def unit_columns(units: tl.tensor, width: tl.tensor, INTERLEAVE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns of Z that hold the gates of `units`, and how much further on their up units are."""
    if INTERLEAVE is None:
        return units, width
    else:
        return units // INTERLEAVE * (2 * INTERLEAVE) + units % INTERLEAVE, INTERLEAVE


@triton.jit
def block_columns(
    block: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr, HALVES: tl.constexpr, INTERLEAVE: tl.constexpr = None
) -> tuple[tl.tensor, tl.tensor]:
    """A block's columns of the product, and which are real. Of two halves of `width`, it has the same part of each."""
    return columns_of_lanes(tl.arange(0, COLUMNS), block, width, COLUMNS, HALVES, INTERLEAVE)


@triton.jit
def columns_of_lanes(
    lanes: tl.tensor,
    block: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    HALVES: tl.constexpr,
    INTERLEAVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`block_columns`, for some `lanes` of the block. Gluon's kernels must make their ranges themselves."""
    UNITS: tl.constexpr = COLUMNS // HALVES
    if HALVES == 1:
        return block * COLUMNS + lanes, block * COLUMNS + lanes < width
    else:
        units = block * UNITS + lanes % UNITS
        gates, to_up = unit_columns(units, width, INTERLEAVE)
        return gates + lanes // UNITS * to_up, units < width


@triton.jit
def times_matrix(
    row_starts: tl.tensor,
    matrices: Stack,
    expert: tl.tensor,
    block: tl.tensor,
    width: tl.tensor,
    inner_size: tl.tensor,
    HALVES: tl.constexpr,
    COLUMNS: tl.constexpr,
    INNER: tl.constexpr,
    EVEN: tl.constexpr,
    PRECISION: tl.constexpr,
    INTERLEAVE: tl.constexpr = None,
) -> tl.tensor:
    """A block of columns of `rows · matrices[expert]ᵀ` in fp32, for the contiguous rows that `row_starts` points at.

    EVEN says that INNER divides `inner_size`, and lets the compiler drop that mask.
    """
    inner = tl.arange(0, INNER)
    left = row_starts[:, None] + inner[None, :]
    columns, real_columns = block_columns(block, width, COLUMNS, HALVES, INTERLEAVE)
    right = expert_rows(matrices, expert, columns)[None, :] + inner.to(tl.int64)[:, None] * matrices.column_stride
    total = tl.zeros([row_starts.shape[0], COLUMNS], tl.float32)
    for done in steps(0, inner_size, INNER):
        real = (inner < inner_size - done) | EVEN
        rows = tl.load(left, real[None, :], other=0)
        matrix = tl.load(right, real[:, None] & real_columns[None, :], other=0)
        right += INNER * tl.cast(matrices.column_stride, tl.int64)
        total = dot(rows, matrix, total, PRECISION)
        left += INNER
    return total


@triton.jit
def half(tile: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """The left or the right half of a tile's columns."""
    left, right = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
    return right if WHICH else left
