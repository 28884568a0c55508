"""The parameters' gradients: sums over each expert's rows, gathered on the way. An idle expert's are zero.

A program walks its rows in order, so the result is the same every time. A hot expert must not be the tail. So the
busiest experts' programs start first, and where one expert's tiles would leave most of the GPU idle, the very busiest
one's rows are cut into parts, which a second kernel adds in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.experts.operands import PerExpert, dtype_of, shape_of_one
from moekit.kernels.experts.triton.gemm import expert_rows, gemm_constants, half
from moekit.kernels.experts.triton.plan import BAND, Plan, expert_span, find_job
from moekit.kernels.experts.triton.stack import Stack, stack_of
from moekit.kernels.experts.triton.tiles import ALL_REGISTERS, HopperTile, precision
from moekit.kernels.launch import cdiv, constants, dot, launch, rounded, steps
from moekit.kernels.permute.permutation import Permutation

_LEAST_PART = 128  # rows, if the busiest expert had them all
_MOST_PARTS = 16
_PART_TILE = 32  # rows and columns per program of their sum
_BIAS_COLUMNS = 64  # per program


class Rows(NamedTuple):
    """Contiguous rows in sorted order, or with `row_to_slot` the tokens from which they are gathered."""

    tensor: Tensor  # not "values", which Triton's tuples use
    row_to_slot: Tensor | None = None


class Jobs(NamedTuple):
    """A job is one expert's gradient, or one part of the busiest expert's."""

    parts: Tensor  # [n, height, width] in fp32, or empty if that gradient is not cut
    height: int
    width: int
    busiest_first: Tensor
    group_ends: Tensor


def weight_gradient(out: PerExpert, left: Rows, right: Rows, plan: Plan, accumulate: bool) -> None:
    """Write, or add, `leftᵀ·right` of each expert into `out`, whose tensors must agree in dtype and strides."""
    gemm = "dw1" if left.row_to_slot is None else "dw2"  # dW1's left side is dZ
    tile = getattr(plan.tiling, gemm)
    permutation = plan.permutation
    height, width = shape_of_one(out)
    tiles = cdiv(height, tile.rows) * cdiv(width, tile.columns)
    room = tile.programs_at_once(left.tensor.device) // tiles
    num_parts = max(min(room, permutation.row_to_slot.numel() // _LEAST_PART, _MOST_PARTS), 1)
    parts = left.tensor.new_empty(num_parts if num_parts > 1 else 0, height, width, dtype=torch.float32)
    stack = stack_of(out, dtype_of(out))
    jobs = Jobs(parts, height, width, plan.busiest_first, permutation.group_ends)
    if isinstance(tile, HopperTile):
        from moekit.kernels.experts.triton.hopper import weight_gradient as hopper

        rows, tokens = (left, right) if gemm == "dw1" else (right, left)
        hopper.weight_gradient(gemm, stack, tokens.tensor, rows.tensor, parts, plan, tile, accumulate)
    else:
        programs = (plan.busiest_first.numel() + num_parts - 1) * tiles
        k = permutation.slot_to_row.shape[1]
        settings = gemm_constants(tile, k=k, accumulate=accumulate, precision=precision(left.tensor.dtype))
        launch(_weight_gradient, programs, jobs, stack, num_parts, left, right, settings, **tile.options())
    if num_parts > 1:
        programs = cdiv(height, _PART_TILE) * cdiv(width, _PART_TILE)
        settings = constants(size=_PART_TILE, accumulate=accumulate)
        launch(_add_parts, programs, jobs, stack, num_parts, settings, maxnreg=ALL_REGISTERS)


def weight_gradient_in_torch(out: PerExpert, left: Rows, right: Rows, plan: Plan, accumulate: bool) -> None:
    lefts = _sorted(left, plan.permutation)
    rights = _sorted(right, plan.permutation)
    for target, rows in zip(out, plan.permutation.group_rows(), strict=True):
        target.copy_(lefts[rows].T @ rights[rows] + (target if accumulate else 0))


def bias_gradient(source: Rows, weights: Tensor | None, plan: Plan) -> Tensor:
    """[E, width] in fp32: the sum of each expert's rows. Gathered rows are first scaled by their `weights`."""
    ends = plan.permutation.group_ends
    width = source.tensor.shape[1]
    out = ends.new_empty(len(ends), width, dtype=torch.float32)
    programs = len(ends) * cdiv(width, _BIAS_COLUMNS)
    sizes = constants(k=plan.permutation.slot_to_row.shape[1], rows=32, columns=_BIAS_COLUMNS)
    launch(_bias_gradient, programs, ends, source, weights, out, width, sizes, maxnreg=ALL_REGISTERS)
    return out


def bias_gradient_in_torch(source: Rows, weights: Tensor | None, plan: Plan) -> Tensor:
    values = _sorted(source, plan.permutation)
    if weights is not None:
        values = values * weights.flatten()[source.row_to_slot, None]
    return torch.stack([values[rows].sum(0) for rows in plan.permutation.group_rows()]).float()


def _sorted(source: Rows, permutation: Permutation) -> Tensor:
    return (source.tensor if source.row_to_slot is None else source.tensor[permutation.row_to_token()]).double()


@triton.jit
def _load_rows(
    source: Rows, rows: tl.tensor, real_rows: tl.tensor, columns: tl.tensor, width: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Zeros outside the expert's rows, where memory may hold anything."""
    if source.row_to_slot is not None:
        rows = tl.load(source.row_to_slot + rows, real_rows, other=0) // K
    pointers = source.tensor + rows.to(tl.int64)[:, None] * width + columns[None, :]
    return tl.load(pointers, real_rows[:, None] & (columns < width)[None, :], other=0)


@triton.jit(do_not_specialize=["num_parts"])
def _weight_gradient(jobs: Jobs, out: Stack, num_parts: tl.tensor, left: Rows, right: Rows, C: tl.constexpr) -> None:
    down = tl.cdiv(jobs.height, C.rows)
    across = tl.cdiv(jobs.width, C.columns)
    job = tl.program_id(0) // (down * across)
    tile = tl.program_id(0) % (down * across)
    expert, start, end = find_job(jobs.group_ends, jobs.busiest_first, job, num_parts)
    is_part = (num_parts > 1) & (job < num_parts)
    if C.accumulate and (start == end) & ~is_part:
        return
    i, j = tl.swizzle2d(tile // across, tile % across, down, across, BAND)
    out_rows = i * C.rows + tl.arange(0, C.rows)
    out_columns = j * C.columns + tl.arange(0, C.columns)

    total = tl.zeros([C.rows, C.columns], tl.float32)
    for first in steps(start, end, C.inner):
        rows = first + tl.arange(0, C.inner)
        lefts = _load_rows(left, rows, rows < end, out_rows, jobs.height, C.k)
        rights = _load_rows(right, rows, rows < end, out_columns, jobs.width, C.k)
        total = dot(lefts.trans(), rights, total, C.precision)

    for quarter in tl.static_range(4):  # a whole tile of `out` would not fit in the registers beside the sum
        values = half(half(total, quarter // 2), quarter % 2)
        columns = j * C.columns + quarter * (C.columns // 4) + tl.arange(0, C.columns // 4)[None, :]
        real = (out_rows < jobs.height)[:, None] & (columns < jobs.width)
        if is_part:
            tl.store(jobs.parts + (job * jobs.height + out_rows[:, None]) * jobs.width + columns, values, real)
        else:
            _deliver(values, out, expert, out_rows[:, None], columns, real, C)


@triton.jit
def _deliver(
    values: tl.tensor,
    out: Stack,
    expert: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    C: tl.constexpr,
) -> None:
    targets = expert_rows(out, expert, rows) + columns.to(tl.int64) * out.column_stride
    if C.accumulate:
        values += tl.load(targets, real, other=0).to(tl.float32)
    tl.store(targets, rounded(values, out.base), real)


@triton.jit(do_not_specialize=["num_parts"])
def _add_parts(jobs: Jobs, out: Stack, num_parts: tl.tensor, C: tl.constexpr) -> None:
    """The parts have no more elements than the GPU's programs hold at once, so int32 indexes them."""
    across = tl.cdiv(jobs.width, C.size)
    rows = tl.program_id(0) // across * C.size + tl.arange(0, C.size)[:, None]
    columns = tl.program_id(0) % across * C.size + tl.arange(0, C.size)[None, :]
    real = (rows < jobs.height) & (columns < jobs.width)
    total = tl.zeros([C.size, C.size], tl.float32)
    for part in steps(0, num_parts):
        total += tl.load(jobs.parts + (part * jobs.height + rows) * jobs.width + columns, real, other=0)
    _deliver(total, out, tl.load(jobs.busiest_first), rows, columns, real, C)


@triton.jit
def _bias_gradient(
    group_ends: tl.tensor, source: Rows, weights: "tl.tensor | None", out: tl.tensor, width: tl.tensor, C: tl.constexpr
) -> None:
    blocks = tl.cdiv(width, C.columns)
    expert = tl.program_id(0) // blocks
    columns = tl.program_id(0) % blocks * C.columns + tl.arange(0, C.columns)
    start, end = expert_span(group_ends, expert)
    total = tl.zeros([C.rows, C.columns], tl.float32)
    for first in steps(start, end, C.rows):
        rows = first + tl.arange(0, C.rows)
        values = _load_rows(source, rows, rows < end, columns, width, C.k).to(tl.float32)
        if weights is not None:
            slots = tl.load(source.row_to_slot + rows, rows < end, other=0)
            values *= tl.load(weights + slots, rows < end, other=0)[:, None]
        total += values
    tl.store(out + expert.to(tl.int64) * width + columns, tl.sum(total, 0), columns < width)
