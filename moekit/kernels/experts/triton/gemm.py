"""What the GEMMs share: their constants, finding an expert's tensors, and multiplying tiles of rows by a matrix."""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.operands import Call
from moekit.kernels.experts.triton.plan import Plan
from moekit.kernels.experts.triton.stack import Stack
from moekit.kernels.experts.triton.tiles import ALL_REGISTERS, AnyTile, HopperTile, precision
from moekit.kernels.launch import Constants, cdiv, constants, dot, launch, steps

NO_ACTIVATION = Activation("none", gated=False)


class RowGemm(NamedTuple):
    """The operands, besides the experts' own, of a GEMM that multiplies sorted rows by their experts' matrices."""

    out: Tensor  # [R, width]. Where there is an activation, it is s ⊙ A
    source: Tensor  # the rows [R, inner], or the tokens [T, inner] from which they are gathered
    width: int
    inner: int
    row_to_slot: Any = None
    scales: Any = None  # the routing weights
    more: Any = None  # an adapter's part of the product
    z: Any = None  # written by `up`, and read by `down_backward`
    dz: Any = None
    ds: Any = None  # [R, blocks of columns]


@cache
def gemm_constants(
    tile: AnyTile, activation: Activation = NO_ACTIVATION, up: bool = False, **more: object
) -> Constants:
    """A GEMM's `C`: the fields of `tile` and `activation`, the number of `halves` of Z, and any `more`.

    A tile has `units` columns of the result. In `up`, its product holds both the gate and the up column of each.
    """
    halves = 2 if activation.gated else 1
    units = tile.columns // halves if up else tile.columns
    return constants(**tile._asdict(), **activation._asdict(), halves=halves, units=units, **more)


def launch_row_gemm(
    kernel: Any, name: str, plan: Plan, op: RowGemm, matrices: Stack, bias: Stack, call: Call | None = None
) -> None:
    """Run the GEMM that has this `name` in a `Tiling`: on its portable `kernel`, or on Hopper's.

    One that gathers its rows from the tokens, and has the activation in its epilogue, needs the `call`.
    """
    tile = getattr(plan.tiling, name)
    k, activation = (call.weights.shape[1], call.activation) if call else (1, NO_ACTIVATION)
    if isinstance(tile, HopperTile):
        from moekit.kernels.experts.triton.hopper import row_gemms

        return row_gemms.launch(name, plan, tile, op, matrices, bias, k, activation)
    # These hold more values for a tile, which would spill from half an SM.
    if op.more is not None or (name == "up" and (not activation.gated or activation.key == "tanh_gelu")):
        tile = tile._replace(registers=ALL_REGISTERS)
    blocks = cdiv(2 * op.width if name == "up" and activation.gated else op.width, tile.columns)
    even = op.inner % tile.inner == 0
    settings = gemm_constants(tile, activation, name == "up", k=k, even=even, precision=precision(op.out.dtype))
    return launch(kernel, plan.table.shape[0] * blocks, op, matrices, bias, plan.table, settings, **tile.options())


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
def block_columns(lanes: tl.tensor, block: tl.tensor, width: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The product's columns for some `lanes` of a block, and which are real."""
    if C.units == C.columns:
        return block * C.columns + lanes, block * C.columns + lanes < width
    else:
        units = block * C.units + lanes % C.units
        gates, to_up = unit_columns(units, width, C.interleave)
        return gates + lanes // C.units * to_up, units < width


@triton.jit
def times_matrix(
    row_starts: tl.tensor, op: RowGemm, matrices: Stack, expert: tl.tensor, block: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """A block of columns of `rows · matrices[expert]ᵀ` in fp32, for the rows that `row_starts` points at.

    `C.even` says that the tile's depth divides the rows' length, and lets the compiler drop that mask.
    """
    inner = tl.arange(0, C.inner)
    left = row_starts[:, None] + inner[None, :]
    columns, real_columns = block_columns(tl.arange(0, C.columns), block, op.width, C)
    right = expert_rows(matrices, expert, columns)[None, :] + inner.to(tl.int64)[:, None] * matrices.column_stride
    total = tl.zeros([C.rows, C.columns], tl.float32)
    for done in steps(0, op.inner, C.inner):
        real = (inner < op.inner - done) | C.even
        rows = tl.load(left, real[None, :], other=0)
        matrix = tl.load(right, real[:, None] & real_columns[None, :], other=0)
        right += C.inner * tl.cast(matrices.column_stride, tl.int64)
        total = dot(rows, matrix, total, C.precision)
        left += C.inner
    return total


@triton.jit
def half(tile: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """The left or the right half of a tile's columns."""
    left, right = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
    return right if WHICH else left
