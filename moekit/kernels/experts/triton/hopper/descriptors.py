"""How TMA, the copy engine of an SM, addresses an expert's rows and an expert's matrix.

A descriptor is a strided view that is made on the host. TMA copies a box of it, reads zeros past its edges and writes
nothing there. Both kinds here have five dimensions, so that one descriptor serves every expert.
"""

import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.triton.hopper import Descriptor, gl
from moekit.kernels.experts.triton.stack import MOST_POSITIONS, Stack

_FAR = 2**30  # more than any expert's rows
FAR = tl.constexpr(_FAR)


def aligned(tensor: Tensor) -> Tensor:
    """Copies need an address that is a multiple of 16. Only a view into a larger buffer can have another."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def sorted_rows(rows: Tensor, height: int, columns: int, sides: int = 1) -> Descriptor:
    """Contiguous rows, in boxes of `height` × `columns` that `row_box` ends at an expert's last row.

    With two `sides`, the left and the right half of the columns each have their own edge.
    The dimension of the rows is `_FAR` long, and an expert's are placed at its far edge. The first two move the
    address back to where they really are, by wrapping round 2⁶⁴, as `triton.tools.ragged_tma` does.
    """
    stride = rows.shape[1]
    width = stride // sides
    shape = (MOST_POSITIONS, MOST_POSITIONS, sides, _FAR, width)
    strides = (2**34 - stride, stride, width, stride, 1)
    return gl.describe(rows, shape, strides, (1, 1, 1, height, columns))


@gl.jit
def row_box(start: tl.tensor, count: tl.tensor, row: tl.tensor, column: tl.tensor, side: tl.tensor) -> list:
    """The box at `row` of the `count` rows from `start`."""
    return [FAR, start + count, side, FAR - count + row, column]


def matrices(stack: Stack, height: int, width: int, box_height: int, box_width: int) -> Descriptor:
    """Each expert's matrix, wherever it lies. A box is at [`expert_position`, 0, 0, row, column].

    It is the matrix as it is stored, also where `stack` is its transpose.
    """
    row = max(stack.row_stride, stack.column_stride)
    shape = (MOST_POSITIONS, 1, 1, height, width)
    return gl.describe(stack.base, shape, (stack.step, row, row, row, 1), (1, 1, 1, box_height, box_width))


def gated_matrices(
    stack: Stack, units: int, width: int, interleave: int | None, box_units: int, box_width: int
) -> Descriptor:
    """Each expert's W1. A box holds the gate rows of `box_units` units and then their up rows, however they are stored.

    It is at [`expert_position`, 0, unit // run, unit % run, column], where a run is `interleave` rows, or all `units`.
    """
    run = interleave or units
    box_run = min(interleave or box_units, box_units)
    row = stack.row_stride
    shape = (MOST_POSITIONS, 2, units // run, run, width)
    strides = (stack.step, run * row, 2 * run * row, row, 1)
    return gl.describe(stack.base, shape, strides, (1, 2, box_units // box_run, box_run, box_width))
