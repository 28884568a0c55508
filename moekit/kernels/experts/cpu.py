"""The `cpu` back end: the experts' passes, one block of rows at a time. operands.py has the algebra.

A block stays in a core's cache. Apart from the results and their fp32 sums, every temporary has one block's rows.
This runs on any device, at the price of reading the group sizes on the host.

oneDNN compiles a GEMM for each new number of rows, and remembers about a thousand. Routing changes at every step,
so where oneDNN is used, each expert's rows are padded to one of a few numbers, by repeating its last row with a
weight of zero.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.kernels import invariant
from moekit.kernels.dtypes import working_dtype
from moekit.kernels.experts import cpu_platform
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.low_rank import Gemms
from moekit.kernels.experts.operands import Call, ExpertWeights, Factors, Gradients, Needs, PerExpert

BLOCK_ELEMENTS = 2**19  # in a block's widest tensor, unless one expert alone has more

Multiply = Callable[..., Tensor]  # as `torch.mm` with `out`


class Padding(NamedTuple):
    source: Tensor  # [n], the real row that each row of a block is, or repeats
    real: Tensor  # which of the n rows are not padding
    filler: Tensor  # and which are


class Block(NamedTuple):
    """Consecutive experts that have rows. Each has its own GEMMs, and they share every other op."""

    experts: list[int]
    sizes: list[int]  # with any padding; they add up to n
    rows: slice  # of Z
    padding: Padding | None
    tokens: Tensor  # [n]
    scale: Tensor  # [n, 1]

    def split(self, *tensors: Tensor) -> Iterator[tuple]:
        """Each expert's number, with its part of each tensor of n rows."""
        return zip(self.experts, *[tensor.split_with_sizes(self.sizes) for tensor in tensors], strict=True)

    def read(self, whole: Tensor) -> Tensor:
        """This block's n rows of a tensor that has Z's rows. It may be a view."""
        own = whole[self.rows]
        return own if self.padding is None else own.index_select(0, self.padding.source)

    def write(self, whole: Tensor, own: Tensor) -> None:
        """The opposite of `read`."""
        if self.padding is None:
            whole[self.rows] = own
        else:
            torch.index_select(own, 0, self.padding.real, out=whole[self.rows])


Share = tuple[Block, Tensor] | None  # with the rows [n, H] to add to the block's tokens


def forward(call: Call, keep_z: bool) -> tuple[Tensor, Tensor]:
    x = call.x
    weight1, weight2, bias1, bias2 = call.experts
    z_width = weight1[0].shape[0]
    all_blocks, dtype, multiply = _cut(call, whole_tiles=call.batch_invariant and x.is_cpu)
    invariant_gemm = invariant.multiply if call.batch_invariant else None
    multiply = invariant_gemm or multiply
    activate = partial(_activate_in_tiles, call) if call.batch_invariant else call.activation
    num_rows = call.permutation.row_to_slot.shape[0]
    wide = working_dtype(x.dtype)
    y = empty(x, num_rows, x.shape[1], dtype=wide) if call.ep_invariant else empty(x, *x.shape, dtype=wide).zero_()
    all_z = empty(x, num_rows if keep_z else 0, z_width)
    if (used := all_blocks[-1].rows.stop if all_blocks else 0) < all_z.shape[0]:
        all_z[used:] = 0

    def work(block: Block) -> Share:
        tokens = block.tokens
        scale = block.scale
        rows = x.index_select(0, tokens).to(dtype)
        in_place = keep_z and block.padding is None
        z = all_z[block.rows] if in_place else x.new_empty(rows.shape[0], z_width)
        for expert, own_z, own_x in block.split(z, rows):
            multiply(own_x, weight1[expert].t(), out=own_z)
            if bias1 is not None:
                own_z.add_(bias1[expert])
        if call.adapters:
            z += call.adapters.first.term(_gemms(block, invariant_gemm), rows)
        if keep_z and not in_place:
            block.write(all_z, z)

        scaled = activate(z, scale.dtype).mul_(scale).to(dtype)
        for expert, out, own_scaled in block.split(rows, scaled):  # X is spent, so the output takes its place
            multiply(own_scaled, weight2[expert].t(), out=out)
        rows = rows.to(y.dtype)
        if call.adapters:
            rows += call.adapters.second.term(_gemms(block, invariant_gemm), scaled)
        if bias2 is not None:
            for expert, out, own_scale in block.split(rows, scale):
                if call.batch_invariant:  # only some of `addcmul_`'s loops may fuse the two roundings
                    out.add_(own_scale.to(out.dtype) * bias2[expert])
                else:
                    out.addcmul_(own_scale, bias2[expert])
        if call.ep_invariant:
            block.write(y, rows)
            return None
        return block, rows

    _run(work, y, all_blocks, call)
    return y if y.dtype == x.dtype or call.ep_invariant else empty(x, *x.shape).copy_(y), all_z


def _activate_in_tiles(call: Call, z: Tensor, dtype: torch.dtype) -> Tensor:
    activation = call.activation
    out = z.new_empty(len(z), call.experts.weight2[0].shape[1], dtype=activation.result_dtype(z.dtype, dtype))
    heights = invariant.ELEMENTWISE_ROWS
    return invariant.in_tiles(lambda z, out: out.copy_(activation(z, dtype)), z, out, heights, activation.is_named)


def backward(call: Call, z: Tensor, dy: Tensor, needs: Needs) -> Gradients:
    x = call.x
    weight1, weight2, bias1, bias2 = call.experts
    wide = working_dtype(x.dtype)
    all_blocks, dtype, multiply = _cut(call)
    dx = empty(x, *x.shape, dtype=wide).zero_() if needs.x else None
    ds = x.new_zeros(z.shape[0] + 1, dtype=wide)
    new_stack = partial(_new_stack, busy={expert for block in all_blocks for expert in block.experts})
    first = WeightGradient(True, weight1, needs.weight1, needs.into1)
    second = WeightGradient(False, weight2, needs.weight2, needs.into2)
    is_deferred = needs.later is not None
    dw1 = new_stack(weight1, any(needs.weight1) and needs.into1 is None and not is_deferred)
    dw2 = new_stack(weight2, any(needs.weight2) and needs.into2 is None and not is_deferred)
    all_dz = empty(x, *z.shape, dtype=dtype) if is_deferred and any(needs.weight1) else None
    all_scaled = empty(x, len(z), weight2[0].shape[1], dtype=dtype) if is_deferred and any(needs.weight2) else None
    db1 = new_stack(bias1, needs.bias1)
    db2 = new_stack(bias2, needs.bias2)
    adapters = call.adapters
    d_adapters = adapters and adapters.zeros()
    wants_dw1 = any(needs.weight1) and not is_deferred

    def work(block: Block) -> Share:
        tokens = block.tokens
        scale = block.scale
        rows = dy.index_select(0, tokens).to(dtype)
        a, pullback = call.activation.with_pullback(block.read(z), scale.dtype)
        g = a.new_empty(a.shape)
        for expert, own_g, own_dy in block.split(g, rows) if needs.g else ():
            cpu_platform.multiply(own_dy, weight2[expert], out=own_g)  # G may be wider than the GEMMs' dtype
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
        if all_scaled is not None:
            block.write(all_scaled, a.mul_(scale).to(dtype))
        elif any(needs.weight2):
            second.add(dw2, multiply, block.split(a.mul_(scale).to(dtype), rows))
        if not needs.dz:
            return None

        dz = pullback(g.mul_(scale)).to(dtype)
        rows = x.index_select(0, tokens).to(dtype) if wants_dw1 or adapters else rows
        if adapters and d_adapters:
            narrow, more_dx = adapters.first.pull_back(_gemms(block), dz)
            adapters.first.write_gradients(_gemms(block), d_adapters.first, rows, dz, narrow)
        if all_dz is not None:
            block.write(all_dz, dz)
        elif wants_dw1:
            first.add(dw1, multiply, block.split(dz, rows))
        for expert, own_dz, own_x in block.split(dz, rows):
            if db1 is not None:
                db1[expert] = own_dz.sum(0, dtype=wide)
            if needs.x:
                multiply(own_dz, weight1[expert], out=own_x)  # X is spent, so dX takes its place
        if not needs.x:
            return None
        return block, rows.to(wide).add_(more_dx) if adapters else rows.to(wide)

    _run(work, dx, all_blocks, call)
    ds = ds[call.permutation.slot_to_row].to(call.weights.dtype)  # -1 reads the zero at the end
    for name, gradient, rows, tokens in (("weight1", first, all_dz, x), ("weight2", second, all_scaled, dy)):
        if rows is not None:
            needs.now_or_later(name, gradient.of_chunks, Factors(rows, tokens, call.permutation))
    if dx is not None and dx.dtype != x.dtype:
        dx = empty(x, *x.shape).copy_(dx)
    return Gradients(dx, ds, dw1, dw2, db1, db2, d_adapters)


def decode(x: Tensor, ids: list[int], weights: Tensor, experts: ExpertWeights, activation: Activation) -> Tensor:
    """`x` [1, H], its k `ids`, none of which is -1, and `weights` [1, k] -> [1, H]. It needs no sort and no gather."""
    weight1, weight2, bias1, bias2 = experts
    dtype, elementwise, _ = cpu_platform.arithmetic_for(x.dtype, True)
    token = x.to(dtype)
    scale = weights.T.to(elementwise)
    z = torch.cat([cpu_platform.matmul(token, weight1[expert].T) for expert in ids]).to(x.dtype)
    if bias1 is not None:
        z += torch.stack([bias1[expert] for expert in ids])
    scaled = activation(z, scale.dtype).mul_(scale).to(dtype).chunk(len(ids))
    rows = torch.cat([cpu_platform.matmul(row, weight2[expert].T) for row, expert in zip(scaled, ids, strict=True)])
    if bias2 is not None:
        rows = rows.to(working_dtype(dtype)).addcmul_(scale, torch.stack([bias2[expert] for expert in ids]))
    return rows.sum(0, keepdim=True).to(x.dtype)  # which torch adds up in at least fp32


class WeightGradient(NamedTuple):
    """dZᵀ·X or dYᵀ·(s ⊙ A) for each expert. It is computed while a block is in the cache, unless it is deferred."""

    is_first: bool
    weight: PerExpert
    wanted: list[bool]
    buffers: Any  # to add it to, in place of a new stack

    def add(self, stack: Tensor | None, multiply: Multiply, by_expert: Iterable[tuple[int, Tensor, Tensor]]) -> None:
        """From each expert's sorted rows and gathered tokens."""
        for expert, rows, gathered in by_expert:
            left, right = (rows, gathered) if self.is_first else (gathered, rows)
            if self.wanted[expert] and stack is None:
                self.buffers[expert].add_(cpu_platform.matmul(left.t(), right))
            elif self.wanted[expert] and stack is not None:
                multiply(left.t(), right, out=stack[expert])

    def of_chunks(self, chunks: list[Factors]) -> Tensor | None:
        """The deferred gradient. One expert's rows at a time are copied together, so that they stay in the cache."""
        spans = [each.permutation.group_rows() for each in chunks]
        row_to_token = [each.permutation.row_to_token() for each in chunks]
        sizes = [sum(span.stop - span.start for span in own) for own in zip(*spans, strict=True)]
        busy = [expert for expert, size in enumerate(sizes) if size]

        def factors_of(expert: int) -> tuple[int, Tensor, Tensor]:
            size = padded_size(sizes[expert])
            rows = chunks[0].rows.new_empty(size, chunks[0].rows.shape[1])
            gathered = chunks[0].tokens.new_empty(size, chunks[0].tokens.shape[1])
            end = 0
            for chunk, own, tokens in zip(chunks, spans, row_to_token, strict=True):
                span = own[expert]
                start, end = end, end + span.stop - span.start
                rows[start:end] = chunk.rows[span]
                torch.index_select(chunk.tokens, 0, tokens[span], out=gathered[start:end])
            rows[end:] = gathered[end:] = 0
            return expert, rows, gathered.to(rows.dtype)

        stack = _new_stack(self.weight, self.buffers is None, set(busy))
        self.add(stack, cpu_platform.multiply, map(factors_of, busy))
        return stack


def _gemms(block: Block, multiply: Multiply | None = None) -> Gemms:
    def times(rows: Tensor, matrices: Tensor) -> Tensor:
        product = rows.new_empty(len(rows), matrices.shape[2])
        for expert, out, own in block.split(product, rows):
            (multiply or cpu_platform.multiply)(own, matrices[expert], out=out)
        return product

    def gradient(out: Tensor, left: Tensor, right: Tensor) -> None:
        for expert, own_left, own_right in block.split(left, right):
            cpu_platform.multiply(own_left.T, own_right, out=out[expert])

    return Gemms(times, gradient)


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """As `like.new_empty`, on huge pages if it is large."""
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.is_cpu and tensor.nbytes >= 2 * cpu_platform.HUGE_PAGE:
        cpu_platform.advise_huge_pages(tensor)
    return tensor


def _new_stack(like: PerExpert | None, wanted: bool, busy: set[int]) -> Tensor | None:
    """Room for a gradient, with zeros for the experts that are not `busy`."""
    if like is None or not wanted:
        return None
    stack = empty(like[0], len(like), *like[0].shape)
    for expert in set(range(len(like))) - busy:
        stack[expert].zero_()
    return stack


# Blocks


def _cut(call: Call, whole_tiles: bool = False) -> tuple[list[Block], torch.dtype, Multiply]:
    """The blocks, the dtype of their GEMMs, and the function that runs those."""
    x = call.x
    weight1, weight2, _, _ = call.experts
    row_to_slot, slot_to_row, group_ends = call.permutation
    arithmetic = cpu_platform.arithmetic_for(x.dtype, x.is_cpu)
    bounds = [0, *group_ends.tolist()]
    sizes = [end - start for start, end in pairwise(bounds)]
    matrix = weight1[0]
    pads = max(*sizes, cpu_platform.FEW_ROWS) * matrix.numel() >= arithmetic.onednn_from
    all_tokens = row_to_slot.long().div_(slot_to_row.shape[1], rounding_mode="trunc")
    all_scales = call.weights.flatten().index_select(0, row_to_slot).to(arithmetic.elementwise).unsqueeze(1)

    # On a GPU a block is one expert, so that rows race for a token only if it names an expert twice.
    max_rows = BLOCK_ELEMENTS // max(matrix.shape) if x.is_cpu else 0
    blocks = []
    for experts in _runs(sizes, max_rows):
        rows = slice(bounds[experts[0]], bounds[experts[-1] + 1])
        block = Block(experts, [sizes[each] for each in experts], rows, None, all_tokens[rows], all_scales[rows])
        if whole_tiles:  # one padding for all, where each batch-invariant GEMM would need its own
            blocks.append(_padded(block, [size + -size % invariant.CPU_HEIGHTS[0] for size in block.sizes]))
        else:
            blocks.append(_padded(block, list(map(padded_size, block.sizes))) if pads else block)

    dtypes = {each.dtype for part in (weight1, weight2) for each in ([part] if isinstance(part, Tensor) else part)}
    needs_no_choice = dtypes == {x.dtype} == {arithmetic.gemm} and not (pads and x.dtype == torch.float32)
    return blocks, arithmetic.gemm, torch.mm if needs_no_choice else cpu_platform.multiply


def padded_size(rows: int) -> int:
    """Exact up to 32, then a multiple of 8, and from 256 on one of 16 numbers in each doubling."""
    step = 1 if rows <= 32 else max(8, 1 << rows.bit_length() - 5)
    return -(-rows // step) * step


def _padded(block: Block, sizes: list[int]) -> Block:
    if sizes == block.sizes:
        return block
    # With 2 real rows padded to 3, and then 1 to 2: is_real [1, 1, 0, 1, 0] and source [0, 1, 1, 2, 2].
    runs = [length for real, size in zip(block.sizes, sizes, strict=True) for length in (real, size - real)]
    is_real = np.repeat([True, False] * len(sizes), runs)
    padding = Padding(*map(torch.from_numpy, (is_real.cumsum() - 1, is_real.nonzero()[0], (~is_real).nonzero()[0])))
    scale = block.scale.index_select(0, padding.source).index_fill_(0, padding.filler, 0)
    return Block(block.experts, sizes, block.rows, padding, block.tokens.index_select(0, padding.source), scale)


def _runs(sizes: list[int], max_rows: int) -> list[list[int]]:
    """The experts that have rows, in runs of at most `max_rows` rows or of one expert."""
    runs: list[list[int]] = []
    total = 0
    for expert, size in enumerate(sizes):
        if size and runs and total + size <= max_rows:
            runs[-1].append(expert)
            total += size
        elif size:
            runs.append([expert])
            total = size
    return runs


def _run(work: Callable[[Block], Share], sums: Tensor | None, blocks: list[Block], call: Call) -> None:
    """Add each block's share to `sums`, in an order that timing cannot change."""
    rows = [sum(block.sizes) for block in blocks]
    # A user's own activation is not known to be safe in threads.
    cores = cpu_platform.count_threads() if len(blocks) > 1 and call.x.is_cpu and call.activation.is_named else 1
    # A block that would leave the other cores idle for long gets all of them instead.
    max_rows = sum(rows) // (2 * cores)
    if cores == 1 or sum(count <= max_rows for count in rows) < cores:
        max_rows = 0
    for block, count in zip(blocks, rows, strict=True):
        if count > max_rows:
            _add_share(sums, work(block))
    if max_rows:
        small = [block for block, count in zip(blocks, rows, strict=True) if count <= max_rows]
        cpu_platform.side_by_side(work, partial(_add_share, sums), small)


def _add_share(sums: Tensor | None, share: Share) -> None:
    if sums is not None and share is not None:
        block, rows = share
        if block.padding is not None:
            rows.index_fill_(0, block.padding.filler, 0)  # a weight of zero would not hide inf
        sums.index_add_(0, block.tokens, rows)
