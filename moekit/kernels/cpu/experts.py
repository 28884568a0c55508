"""The experts' forward and backward passes, one block of rows at a time. operands.py has the algebra.

Apart from the results and their fp32 sums, every temporary has one block's rows. This runs on any device, at the
price of reading the group sizes on the host. Weight gradients that are put off keep their operands until then.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.kernels.activations import working_dtype
from moekit.kernels.cpu import blocks, memory
from moekit.kernels.cpu.blocks import Block
from moekit.kernels.cpu.gemm import elementwise_dtype, gemm_dtype, multiply
from moekit.kernels.low_rank import Gemms
from moekit.kernels.operands import Call, Gradients, Needs, PerExpert

Share = tuple[Block, Tensor] | None  # with the rows [n, H] to add to the block's tokens


def forward(call: Call, keep_z: bool) -> tuple[Tensor, Tensor]:
    x = call.x
    weight1, weight2, bias1, bias2 = call.experts
    dtype = gemm_dtype(x)
    z_width = weight1[0].shape[0]
    all_blocks = blocks.cut(call, elementwise_dtype(dtype))
    y = _zero_sums(x)
    all_z = memory.empty(x, len(call.permutation.row_to_slot) if keep_z else 0, z_width)
    if keep_z:
        all_z[all_blocks[-1].rows.stop if all_blocks else 0 :] = 0

    def work(block: Block) -> Share:
        tokens = block.tokens
        scale = block.scale
        rows = x.index_select(0, tokens).to(dtype)
        in_place = keep_z and block.padding is None
        z = all_z[block.rows] if in_place else x.new_empty(rows.shape[0], z_width)
        for expert, own_z, own_x in block.split(z, rows):
            multiply(own_z, own_x, weight1[expert].T)
            if bias1 is not None:
                own_z.add_(bias1[expert])
        if call.adapters:
            z += call.adapters.first.term(_gemms(block), rows)
        if keep_z and not in_place:
            block.write(all_z, z)

        scaled = call.activation(z, scale.dtype).mul_(scale).to(dtype)
        for expert, out, own_scaled in block.split(rows, scaled):  # X is spent, so the output takes its place
            multiply(out, own_scaled, weight2[expert].T)
        rows = rows.to(y.dtype)
        if call.adapters:
            rows += call.adapters.second.term(_gemms(block), scaled)
        if bias2 is not None:
            for expert, out, own_scale in block.split(rows, scale):
                out.addcmul_(own_scale, bias2[expert])
        return block, rows

    blocks.run(work, partial(_add_share, y), all_blocks, call)
    return memory.cast(y, x.dtype), all_z


def backward(call: Call, z: Tensor, dy: Tensor, needs: Needs) -> Gradients:
    x = call.x
    weight1, weight2, bias1, bias2 = call.experts
    dtype = gemm_dtype(x)
    wide = working_dtype(x.dtype)
    all_blocks = blocks.cut(call, elementwise_dtype(dtype))
    dx = _zero_sums(x) if needs.x else None
    ds = x.new_zeros(z.shape[0] + 1, dtype=wide)
    new_stack = partial(_new_stack, busy={expert for block in all_blocks for expert in block.experts})
    dw1 = new_stack(weight1, any(needs.weight1) and needs.into1 is None)
    dw2 = new_stack(weight2, any(needs.weight2) and needs.into2 is None)
    db1 = new_stack(bias1, needs.bias1)
    db2 = new_stack(bias2, needs.bias2)
    into1 = dw1 if needs.into1 is None else needs.into1
    into2 = dw2 if needs.into2 is None else needs.into2
    adapters = call.adapters
    d_adapters = adapters and adapters.zeros()
    first = _WeightGradient(into1, needs.weight1, dw1, None if needs.later is None else [])
    second = _WeightGradient(into2, needs.weight2, dw2, None if needs.later is None else [])

    def work(block: Block) -> Share:
        tokens = block.tokens
        scale = block.scale
        rows = dy.index_select(0, tokens).to(dtype)
        a, pullback = call.activation.with_pullback(block.read(z), scale.dtype)
        g = a.new_empty(a.shape)
        for expert, own_g, own_dy in block.split(g, rows) if needs.g else ():
            multiply(own_g, own_dy, weight2[expert])
        if adapters and d_adapters:
            narrow, more_g = adapters.second.pull_back(_gemms(block), rows)
            adapters.second.write_gradients(_gemms(block), d_adapters.second, (a * scale).to(dtype), rows, narrow)
            g += more_g
        own_ds = torch.sum(g * a, 1, dtype=wide) if needs.weights else a.new_zeros(len(a), dtype=wide)
        if bias2 is not None:
            for expert, own_dy, own_scale, from_bias in block.split(rows.to(wide), scale.to(wide), own_ds):
                from_bias.addmv_(own_dy, bias2[expert].to(wide))
                if db2 is not None:
                    db2[expert] = own_scale[:, 0] @ own_dy
        block.write(ds, own_ds)
        if into2 is not None:
            second.add(block, rows, a.mul_(scale).to(dtype))
        if not needs.dz:
            return None

        dz = pullback(g.mul_(scale)).to(dtype)
        rows = rows if into1 is None and not adapters else x.index_select(0, tokens).to(dtype)
        if adapters and d_adapters:
            narrow, more_dx = adapters.first.pull_back(_gemms(block), dz)
            adapters.first.write_gradients(_gemms(block), d_adapters.first, rows, dz, narrow)
        if into1 is not None:
            first.add(block, dz, rows)
        if needs.later is not None:
            rows = torch.empty_like(rows)  # a weight's gradient has yet to read them
        for expert, own_dz, own_x in block.split(dz, rows):
            if db1 is not None:
                db1[expert] = own_dz.sum(0, dtype=wide)
            if needs.x:
                multiply(own_x, own_dz, weight1[expert])  # X is spent, so dX takes its place
        if not needs.x:
            return None
        return block, rows.to(wide).add_(more_dx) if adapters else rows.to(wide)

    blocks.run(work, partial(_add_share, dx), all_blocks, call)
    ds = ds[call.permutation.slot_to_row].to(call.weights.dtype)  # -1 reads the zero at the end
    dw1 = needs.now_or_later("weight1", first.finish)
    dw2 = needs.now_or_later("weight2", second.finish)
    return Gradients(None if dx is None else memory.cast(dx, x.dtype), ds, dw1, dw2, db1, db2, d_adapters)


class _WeightGradient(NamedTuple):
    """`leftᵀ·right` for each expert. It is computed while a block is in the cache, unless it is to wait."""

    into: Any  # `stack`, or the buffers to add to
    wanted: list[bool]
    stack: Tensor | None
    waiting: list[tuple[Block, Tensor, Tensor]] | None

    def add(self, block: Block, left: Tensor, right: Tensor) -> None:
        if self.waiting is None:
            self._multiply(block, left, right)
        else:
            self.waiting.append((block, left, right))

    def finish(self) -> Tensor | None:
        while self.waiting:
            self._multiply(*self.waiting.pop())
        return self.stack

    def _multiply(self, block: Block, left: Tensor, right: Tensor) -> None:
        for expert, own_left, own_right in block.split(left, right):
            if self.wanted[expert]:
                multiply(self.into[expert], own_left.T, own_right, accumulate=self.stack is None)


def _gemms(block: Block) -> Gemms:
    def times(rows: Tensor, matrices: Tensor) -> Tensor:
        product = rows.new_empty(len(rows), matrices.shape[2])
        for expert, out, own in block.split(product, rows):
            multiply(out, own, matrices[expert])
        return product

    def gradient(out: Tensor, left: Tensor, right: Tensor) -> None:
        for expert, own_left, own_right in block.split(left, right):
            multiply(out[expert], own_left.T, own_right)

    return Gemms(times, gradient)


def _zero_sums(x: Tensor) -> Tensor:
    return memory.empty(x, *x.shape, dtype=working_dtype(x.dtype)).zero_()


def _add_share(sums: Tensor | None, share: Share) -> None:
    if sums is not None and share is not None:
        block, rows = share
        if block.padding is not None:
            rows.index_fill_(0, block.padding.filler, 0)  # a weight of zero would not hide inf
        sums.index_add_(0, block.tokens, rows)


def _new_stack(like: PerExpert | None, wanted: bool, busy: set[int]) -> Tensor | None:
    """Room for a gradient, with zeros for the experts that are not `busy`."""
    if like is None or not wanted:
        return None
    stack = memory.empty(like[0], len(like), *like[0].shape)
    for expert in set(range(len(like))) - busy:
        stack[expert].zero_()
    return stack
