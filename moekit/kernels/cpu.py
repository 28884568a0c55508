"""The `cpu` back end: one expert at a time, so every temporary is one expert's size and stays in cache.

It runs on any device, at the price of reading the group sizes on the host. operands.py has the algebra.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from moekit.kernels.activations import working_dtype
from moekit.kernels.cpu_gemm import gemm_dtype, times_weight, weight_gradient
from moekit.kernels.operands import Call, Gradients, Needs, PerExpert

_LARGE, _CACHE_LINE = 16 * 2**20, 64  # bytes


def forward(call: Call, keep_z: bool) -> tuple[Tensor, Tensor]:
    x, (weight1, weight2, bias1, bias2) = call.x, call.experts
    gemm = gemm_dtype(x)
    y = torch.zeros(x.shape, dtype=working_dtype(x.dtype), device=x.device)
    z = _empty(x, len(call.permutation.row_to_slot), len(weight1[0]))
    z[int(call.permutation.group_ends[-1]) :] = 0

    for expert, rows, tokens, scale in _each_expert(call):
        if not len(tokens):
            continue
        product = times_weight(x.index_select(0, tokens).to(gemm), weight1[expert].T)
        z[rows] = product if bias1 is None else product.add_(bias1[expert])
        scaled = (call.activation(z[rows]) * scale).to(gemm)
        output = times_weight(scaled, weight2[expert].T).to(y.dtype)
        if bias2 is not None:
            output.addcmul_(scale, bias2[expert])
        y.index_add_(0, tokens, output)
    return y.to(x.dtype), z if keep_z else z.new_empty(0, z.shape[1])


def backward(call: Call, z: Tensor, dy: Tensor, needs: Needs) -> Gradients:
    x, (weight1, weight2, bias1, bias2) = call.x, call.experts
    gemm, work = gemm_dtype(x), working_dtype(x.dtype)
    dx = torch.zeros(x.shape, dtype=work, device=x.device) if needs.x else None
    ds = call.weights.new_zeros(call.weights.shape) if needs.weights else None
    dw1, dw2 = _empty_stack(weight1, any(needs.weight1)), _empty_stack(weight2, any(needs.weight2))
    db1, db2 = _empty_stack(bias1, needs.bias1), _empty_stack(bias2, needs.bias2)

    for expert, rows, tokens, scale in _each_expert(call):
        if not len(tokens):
            for stack in (dw1, dw2, db1, db2):
                if stack is not None:
                    stack[expert] = 0
            continue
        dy_rows = dy.index_select(0, tokens).to(gemm)
        a, pullback = call.activation.with_pullback(z[rows])
        if dw2 is not None and needs.weight2[expert]:
            weight_gradient(dw2[expert], dy_rows, (a * scale).to(gemm))
        if db2 is not None:
            db2[expert] = (dy_rows * scale).sum(0)
        if ds is None and not needs.dz:
            continue

        g = times_weight(dy_rows, weight2[expert]).to(work)
        if ds is not None:
            ds_rows = (g * a).sum(1)
            if bias2 is not None:
                ds_rows += (dy_rows.to(work) * bias2[expert]).sum(1)
            ds.view(-1)[call.permutation.row_to_slot[rows]] = ds_rows.to(ds.dtype)
        if not needs.dz:
            continue

        dz = pullback(g.mul_(scale))
        if db1 is not None:
            db1[expert] = dz.sum(0)
        dz = dz.to(gemm)
        if dw1 is not None and needs.weight1[expert]:
            weight_gradient(dw1[expert], dz, x.index_select(0, tokens).to(gemm))
        if dx is not None:
            dx.index_add_(0, tokens, times_weight(dz, weight1[expert]).to(work))
    for into, stack in ((needs.into1, dw1), (needs.into2, dw2)):
        if into is not None and stack is not None:
            torch._foreach_add_(list(into), stack.unbind())
    return Gradients(None if dx is None else dx.to(x.dtype), ds, dw1, dw2, db1, db2)


def _each_expert(call: Call) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """Each expert's number, its rows of Z, their tokens [n] and their routing weights [n, 1]."""
    row_to_token = call.permutation.row_to_token()
    scale = call.weights.flatten()[call.permutation.row_to_slot, None].to(working_dtype(call.x.dtype))
    start = 0
    for expert, end in enumerate(call.permutation.group_ends.tolist()):
        rows = slice(start, end)
        yield expert, rows, row_to_token[rows], scale[rows]
        start = end


def _empty_stack(like: PerExpert | None, wanted: bool) -> Tensor | None:
    return _empty(like[0], len(like), *like[0].shape) if wanted and like is not None else None


def _empty(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty`. Large ones come from NumPy, which asks for huge pages and so spares most page faults."""
    size = math.prod(shape) * like.element_size()
    if not like.is_cpu or size < _LARGE:
        return like.new_empty(shape)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start : start + size]).view(like.dtype).view(shape).detach()
