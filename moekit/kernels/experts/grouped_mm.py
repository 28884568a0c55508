"""The `grouped_mm` back end: all experts at once, through `torch.nn.functional.grouped_mm`.

No shape here depends on the routing, so this code never waits for the device. Rows past the last group
hold whatever torch left there: they are never summed, and never multiplied by zero to hide them.
operands.py has the algebra.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.experts.low_rank import Gemms
from moekit.kernels.experts.operands import Call, Factors, Gradients, Needs, PerExpert, joined
from moekit.kernels.permute.permutation import Permutation, sum_rows_in_torch

_ALIGNMENT = 16  # bytes, for every base address and row
_MOST_BLOCKS = 16  # so that blocks cost few kernel launches
LEAST_BLOCK = 2**20  # elements


def forward(call: Call, keep_z: bool) -> tuple[Tensor, Tensor]:
    x = call.x
    weight1, weight2, bias1, bias2 = call.experts
    permutation = call.permutation
    scale = call.row_scale()
    z = _times_weight(x[permutation.row_to_token()], _stack(weight1, x), permutation, transpose=True)
    if bias1 is not None:
        z += _row_bias(bias1, call)
    if call.adapters:
        z += call.adapters.first.term(_gemms(permutation), x[permutation.row_to_token()])
    scaled = x.new_empty(len(z), weight2[0].shape[1])
    for block in _blocks(z):
        scaled[block] = call.activation(z[block]) * scale[block]
    rows = _times_weight(scaled, _stack(weight2, x), permutation, transpose=True)
    if bias2 is not None:
        rows.addcmul_(scale, _row_bias(bias2, call))
    if call.adapters:
        rows += call.adapters.second.term(_gemms(permutation), scaled)
    return sum_rows_in_torch(rows, permutation.slot_to_row), z if keep_z else z.new_empty(0, z.shape[1])


def backward(call: Call, z: Tensor, dy: Tensor, needs: Needs) -> Gradients:
    x = call.x
    weight1, weight2, bias1, bias2 = call.experts
    permutation = call.permutation
    row_to_token = permutation.row_to_token()
    slot_to_row = permutation.slot_to_row
    scale = call.row_scale()
    width = weight2[0].shape[1]
    dx = ds = dw1 = dw2 = db1 = db2 = None
    adapters = call.adapters
    d_adapters = adapters and adapters.zeros()
    gemms = _gemms(permutation)

    dy_rows = dy[row_to_token]
    g = _times_weight(dy_rows, _stack(weight2, x), permutation) if needs.g else x.new_empty(len(z), width)
    if adapters:
        narrow, more_g = adapters.second.pull_back(gemms, dy_rows)
        g += more_g
        del more_g
    dz = z.new_empty(z.shape if needs.dz else 0)
    ds_rows = scale.new_zeros(len(z))
    for block in _blocks(z):
        a, pullback = call.activation.with_pullback(z[block])
        if needs.weights:
            ds_rows[block] = (g[block] * a).sum(1)
        if needs.weights and bias2 is not None:
            ds_rows[block] += (dy_rows[block].to(a.dtype) * _row_bias(bias2, call, block)).sum(1)
        if needs.dz:
            dz[block] = pullback(g[block] * scale[block])
        if any(needs.weight2) or adapters:
            g[block] = a * scale[block]  # these rows of G are spent, so s ⊙ A takes their place

    if needs.weights:
        ds = F.pad(ds_rows, (0, 1))[slot_to_row].to(call.weights.dtype)  # -1 reads the appended zero
    if needs.bias2 and bias2 is not None:
        db2 = _weight_gradient(dy_rows, scale.to(x.dtype), permutation).squeeze(2).to(bias2[0].dtype)
    if adapters and d_adapters:
        adapters.second.write_gradients(gemms, d_adapters.second, g, dy_rows, narrow)
    del dy_rows
    if any(needs.weight2):
        dw2 = needs.now_or_later("weight2", partial(_deliver, False, weight2, needs.into2), Factors(g, dy, permutation))
    del g

    if adapters and d_adapters:
        narrow, more_dx = adapters.first.pull_back(gemms, dz)
        adapters.first.write_gradients(gemms, d_adapters.first, x[row_to_token], dz, narrow)
    if needs.x:
        dx = _times_weight(dz, _stack(weight1, x), permutation)
        dx = sum_rows_in_torch(dx.add_(more_dx) if adapters else dx, slot_to_row)
    if any(needs.weight1):
        dw1 = needs.now_or_later("weight1", partial(_deliver, True, weight1, needs.into1), Factors(dz, x, permutation))
    if needs.bias1 and bias1 is not None:
        db1 = _weight_gradient(dz, dz.new_ones(len(dz), 1), permutation).squeeze(2).to(bias1[0].dtype)
    return Gradients(dx, ds, dw1, dw2, db1, db2, d_adapters)


def _gemms(permutation: Permutation) -> Gemms:
    def gradient(out: Tensor, left: Tensor, right: Tensor) -> None:
        out.copy_(_weight_gradient(left, right, permutation))

    return Gemms(lambda rows, matrices: _times_weight(rows, matrices, permutation), gradient)


def _blocks(z: Tensor) -> list[slice]:
    """Runs of rows for the elementwise steps, whose fp32 temporaries for all of Z would dwarf Z itself."""
    step = max(-(-len(z) // _MOST_BLOCKS), LEAST_BLOCK // z.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(z), step)]


def _times_weight(rows: Tensor, weight: Tensor, permutation: Permutation, transpose: bool = False) -> Tensor:
    """Each row times its expert's matrix: [R, K] by [E, K, N], or by [E, N, K] with `transpose`."""
    width = weight.shape[1 if transpose else 2]
    if not len(rows):
        return rows.new_empty(0, width)
    # The GEMM takes a matrix by rows or by columns, so neither kind is copied.
    weight = _aligned(weight.mT).mT if weight.mT.is_contiguous() else _aligned(weight)
    product = F.grouped_mm(_aligned(rows), weight.mT if transpose else weight, offs=permutation.group_ends)
    return product[:, :width].contiguous()


def _weight_gradient(left: Tensor, right: Tensor, permutation: Permutation) -> Tensor:
    """`leftᵀ · right` over each expert's rows: [R, N] and [R, K] -> [E, N, K]."""
    height = left.shape[1]
    width = right.shape[1]
    if not len(left):
        return left.new_zeros(len(permutation.group_ends), height, width)
    # With the rows as the outer dimension of both operands, a group may start at any row.
    product = F.grouped_mm(_aligned(left).T, _aligned(right), offs=permutation.group_ends)
    idle = permutation.group_sizes() == 0  # some GPUs leave an empty group's output unwritten
    return product[:, :height, :width].contiguous().masked_fill_(idle[:, None, None], 0)


def _aligned(tensor: Tensor) -> Tensor:
    """Contiguous, aligned, and padded with zeros in every dimension but the first. Usually `tensor` itself."""
    unit = _ALIGNMENT // tensor.element_size()
    padding = [amount for size in reversed(tensor.shape[1:]) for amount in (0, -size % unit)]
    if any(padding):
        return F.pad(tensor, padding).contiguous()
    if tensor.is_contiguous() and tensor.storage_offset() % unit == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _stack(tensors: PerExpert, like: Tensor) -> Tensor:
    """A copy, if one is needed, lives for one GEMM and is not kept for backward."""
    return (tensors if isinstance(tensors, Tensor) else torch.stack(list(tensors))).to(like.dtype)


def _deliver(is_first: bool, weight: PerExpert, into: PerExpert | None, chunks: list[Factors]) -> Tensor | None:
    rows, tokens, permutation = joined(chunks)
    gathered = tokens[permutation.row_to_token()]
    left, right = (rows, gathered) if is_first else (gathered, rows)
    gradient = _weight_gradient(left, right, permutation)
    if into is None:
        return gradient.to(weight[0].dtype)
    torch._foreach_add_(list(into), gradient.unbind())
    return None


def _row_bias(bias: PerExpert, call: Call, block: slice = slice(None)) -> Tensor:
    rows = torch.arange(len(call.permutation.row_to_slot), device=call.x.device, dtype=torch.int32)
    row_to_expert = torch.searchsorted(call.permutation.group_ends, rows[block], right=True)
    return _stack(bias, call.x)[row_to_expert.clamp_(max=len(bias) - 1)]
