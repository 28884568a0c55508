"""Gather dY, multiply by W2, and go back through the routing weights and the activation.

`G = dY·W2` never reaches memory. What does is dZ, `s ⊙ A` for dW2, and each block of columns' share of ds.
"""

import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.operands import Call
from moekit.kernels.triton.activations import activate, activate_gated, constants
from moekit.kernels.triton.gemm import half, times_matrix
from moekit.kernels.triton.plan import Plan, find_tile, tile_rows
from moekit.kernels.triton.portable import launch, rounded, steps
from moekit.kernels.triton.stack import Stack, load_bias, stack_of


def down_backward(call: Call, z: Tensor, dy: Tensor, plan: Plan, needs_g: bool) -> tuple[Tensor, Tensor, Tensor]:
    """dZ like `z`, ds [T, k] and `s ⊙ A` [R, F]. Without `needs_g` the GEMM is skipped, and only the last holds."""
    experts = call.experts
    tile = plan.tiling.down_backward
    hidden, width = experts.weight2[0].shape
    blocks = triton.cdiv(width, tile.columns)
    dz = z.new_empty(z.shape if needs_g else 0)
    scaled = z.new_empty(len(z), width)
    ds_parts = call.weights.new_zeros(*call.weights.shape, blocks)
    launch(
        _down_backward,
        len(plan.table) * blocks,
        dy,
        z,
        call.weights,
        stack_of(experts.weight2 if needs_g else None, dy.dtype, transposed=True),
        stack_of(experts.bias2, dy.dtype),
        dz,
        ds_parts,
        scaled,
        plan.table,
        plan.permutation.row_to_slot,
        hidden,
        width,
        K=call.weights.shape[1],
        EVEN=hidden % tile.inner == 0,
        **constants(call.activation),
        **tile.options(dy),
    )
    return dz, ds_parts.sum(2), scaled


def down_backward_in_torch(
    call: Call, z: Tensor, dy: Tensor, plan: Plan, needs_g: bool
) -> tuple[Tensor, Tensor, Tensor]:
    _, weight2, _, bias2 = call.experts
    permutation = plan.permutation
    gathered = dy[permutation.row_to_token()].double()
    scale = call.row_scale()
    a, pullback = call.activation.with_pullback(z.double())
    g = a.new_zeros(a.shape)
    ds = a.new_zeros(call.weights.numel())
    for expert, rows in enumerate(permutation.group_rows() if needs_g else []):
        g[rows] = gathered[rows] @ weight2[expert].double()
        from_bias = 0 if bias2 is None else gathered[rows] @ bias2[expert].double()
        ds[permutation.row_to_slot[rows]] = (g[rows] * a[rows]).sum(1) + from_bias
    dz = pullback(g * scale).to(z.dtype) if needs_g else z.new_empty(0)
    return dz, ds.view(call.weights.shape).float(), (a * scale).to(z.dtype)


@triton.jit
def _down_backward(
    dy: tl.tensor,
    z: tl.tensor,
    weights: tl.tensor,
    weight2: Stack,
    bias2: Stack,
    dz_out: tl.tensor,
    ds_parts: tl.tensor,
    scaled_out: tl.tensor,
    table: tl.tensor,
    row_to_slot: tl.tensor,
    hidden: tl.tensor,
    width: tl.tensor,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, COLUMNS)
    expert, start, count, block = find_tile(table, blocks)
    if count == 0:
        return
    rows, real_rows = tile_rows(start, count, ROWS)
    slots = tl.load(row_to_slot + rows).to(tl.int64)
    tokens = dy + slots // K * hidden
    if weight2.base is not None:
        columns = block * COLUMNS + tl.arange(0, COLUMNS)
        product = times_matrix(tokens, weight2, expert, columns, columns < width, hidden, INNER, EVEN, PRECISION)

    scale = tl.load(weights + slots)[:, None]
    ds = tl.zeros([ROWS], tl.float32)
    for part in tl.static_range(4):  # all of Z's tile would not fit in the registers beside the product
        units = block * COLUMNS + part * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
        real = real_rows[:, None] & (units < width)
        in_z = rows[:, None] * (HALVES * width) + units
        first = tl.load(z + in_z, real, other=0).to(tl.float32)
        if HALVES == 2:
            up = tl.load(z + in_z + width, real, other=0).to(tl.float32)
            a, slope, by_up = activate_gated(first, up, ACTIVATION, CLAMP, OFFSET)
        else:
            a, slope = activate(first, ACTIVATION)
        tl.store(scaled_out + rows[:, None] * width + units, rounded(a * scale, z), real)
        if weight2.base is not None:
            g = half(half(product, part // 2), part % 2)
            ds += tl.sum(g * a, 1)
            tl.store(dz_out + in_z, rounded(g * scale * slope, z), real)
            if HALVES == 2:
                tl.store(dz_out + in_z + width, rounded(g * scale * by_up, z), real)

    if weight2.base is not None:
        if bias2.base is not None:
            ds += _times_bias(tokens, bias2, expert, block, blocks, hidden, INNER)
        tl.store(ds_parts + slots * blocks + block, ds, real_rows)


@triton.jit
def _times_bias(
    tokens: tl.tensor,
    bias: Stack,
    expert: tl.tensor,
    block: tl.tensor,
    blocks: tl.tensor,
    hidden: tl.tensor,
    INNER: tl.constexpr,
) -> tl.tensor:
    """A share of `dY·b2`. The programs of one row tile take turns along the hidden size."""
    total = tl.zeros(tokens.shape, tl.float32)
    for first in steps(block * INNER, hidden, blocks * INNER):
        columns = first + tl.arange(0, INNER)
        dy = tl.load(tokens[:, None] + columns[None, :], columns[None, :] < hidden, other=0).to(tl.float32)
        total += tl.sum(dy * load_bias(bias, expert, columns, columns < hidden)[None, :], 1)
    return total
