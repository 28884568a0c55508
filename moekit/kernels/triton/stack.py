"""How a kernel finds an expert's tensor, whether the experts' tensors are stacked or lie anywhere in memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.operands import PerExpert


class Stack(NamedTuple):
    """Expert e's tensor starts `step · table[e]` elements from `base`, or `step · e` without a table.

    Triton notes which integer arguments are multiples of 16, so such a step keeps the loads wide.
    """

    base: Tensor | None  # None for no tensors. Triton 3.6 cannot compare a tuple itself with None
    table: Tensor | None  # [E] int64
    step: int
    row_stride: int
    column_stride: int  # 0 for a bias


def stack_of(tensors: PerExpert | None, dtype: torch.dtype, transposed: bool = False) -> Stack:
    """Copies only to change the dtype, as autocast asks, or if the experts' strides differ."""
    if tensors is None:
        return Stack(None, None, 0, 0, 0)
    if not isinstance(tensors, Tensor) and not _is_uniform(tensors, dtype):
        tensors = torch.stack([tensor.to(dtype) for tensor in tensors])
    if isinstance(tensors, Tensor):
        base = tensors.to(dtype)
        table = None
        step, *strides = base.stride()
    else:
        base = tensors[0]
        strides = list(tensors[0].stride())
        table, step = _table(list(tensors))
    row_stride, column_stride = [*strides, 0][:2]
    if transposed:
        row_stride, column_stride = column_stride, row_stride
    return Stack(base, table, step, row_stride, column_stride)


def _is_uniform(tensors: PerExpert, dtype: torch.dtype) -> bool:
    strides = tensors[0].stride()
    return all(tensor.dtype == dtype and tensor.stride() == strides for tensor in tensors)


def _table(tensors: list[Tensor]) -> tuple[Tensor, int]:
    """Built at each call, since optimizers move parameters.

    From pinned memory the copy does not wait, and torch keeps that memory for good if a CUDA graph captures it.
    """
    start = tensors[0].data_ptr()
    size = tensors[0].element_size()
    offsets = [(tensor.data_ptr() - start) // size for tensor in tensors]
    step = 1 if any(offset % 16 for offset in offsets) else 16
    table = torch.tensor([offset // step for offset in offsets], device="cpu", pin_memory=tensors[0].is_cuda)
    return table.to(tensors[0].device, non_blocking=True), step


@triton.jit
def expert_rows(stack: Stack, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Pointers to the starts of some `rows` of one expert's matrix, or to those elements of its bias."""
    position = expert.to(tl.int64)
    if stack.table is not None:
        position = tl.load(stack.table + expert)
    return stack.base + position * stack.step + rows.to(tl.int64) * stack.row_stride


@triton.jit
def load_bias(bias: Stack, expert: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(expert_rows(bias, expert, columns), mask, other=0).to(tl.float32)
