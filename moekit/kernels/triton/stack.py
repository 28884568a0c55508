"""How a kernel finds an expert's tensor, whether the experts' tensors are stacked or lie anywhere in memory."""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels import eager
from moekit.kernels.operands import PerExpert, as_stacked


class Stack(NamedTuple):
    """Expert e's tensor starts `step · table[e]` elements from `base`, or `step · e` without a table.

    Triton notes which integer arguments are multiples of 16, so such a step keeps the loads wide.
    """

    base: Tensor | None  # None for no tensors. Triton 3.6 cannot compare a tuple itself with None
    table: Tensor | None  # [E] int64
    step: int
    row_stride: int
    column_stride: int  # 0 for a bias


NO_TENSORS = Stack(None, None, 0, 0, 0)
MOST_POSITIONS = 0x7FFF0000  # that a TMA descriptor's first dimension counts


def stack_of(tensors: PerExpert | None, dtype: torch.dtype, transposed: bool = False) -> Stack:
    """Copies only to change the dtype, as autocast asks, or if the experts' strides differ."""
    if tensors is None:
        return NO_TENSORS
    if isinstance(tensors, Tensor) or not _is_uniform(tensors, dtype):
        base = as_stacked(tensors, dtype)
        table = None
        step, *strides = base.stride()
    else:
        table, step, lowest = _table(tensors)
        base = tensors[lowest]
        strides = list(base.stride())
    row_stride, column_stride = [*strides, 0][:2]
    if transposed:
        row_stride, column_stride = column_stride, row_stride
    return Stack(base, table, step, row_stride, column_stride)


def _is_uniform(tensors: Sequence[Tensor], dtype: torch.dtype) -> bool:
    if set(map(attrgetter("dtype"), tensors)) != {dtype}:
        return False
    return all(map(Tensor.is_contiguous, tensors)) or len(set(map(Tensor.stride, tensors))) == 1


def _table(tensors: Sequence[Tensor]) -> tuple[Tensor, int, int]:
    """The table, the step, and which tensor is the base.

    A table is kept under the addresses that it holds, so a tensor that has moved gets another.

    It is also kept by stream, which orders its upload and its release with the kernels that read it.
    """
    device = tensors[0].device
    arguments = (tuple(map(Tensor.data_ptr, tensors)), tensors[0].element_size(), device)
    if eager.may_be_captured(device):  # then the upload has to be in the graph, and the table in the graph's memory
        return _upload(*arguments)
    return _upload_once(*arguments, torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0)


def _upload(addresses: tuple[int, ...], itemsize: int, device: torch.device) -> tuple[Tensor, int, int]:
    """From pinned memory the copy does not wait, and torch keeps that memory for good if a CUDA graph captures it."""
    positions, step = _positions(addresses, itemsize)
    table = torch.tensor(positions, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True), step, positions.index(0)


@lru_cache(4096)  # a layer has up to six
def _upload_once(
    addresses: tuple[int, ...], itemsize: int, device: torch.device, stream: int
) -> tuple[Tensor, int, int]:
    return _upload(addresses, itemsize, device)


def _positions(addresses: tuple[int, ...], itemsize: int) -> tuple[list[int], int]:
    """Counted from the lowest address, in the longest step that serves, since TMA counts from 0 to `MOST_POSITIONS`."""
    lowest = min(addresses)
    offsets = [(address - lowest) // itemsize for address in addresses]
    step = math.gcd(2**20, *offsets)
    return [offset // step for offset in offsets], step


def tma_reaches(matrices: PerExpert) -> bool:
    """Whether one descriptor can address them all: row by row, aligned, and not too far from each other."""
    tensors = [matrices] if isinstance(matrices, Tensor) else matrices
    *strides, last = tensors[0].stride()
    is_dense = last == 1 and all(stride and stride % 16 == 0 for stride in strides)
    return is_dense and _are_in_reach(tuple(map(Tensor.data_ptr, tensors)), tensors[0].element_size())


@lru_cache(4096)
def _are_in_reach(addresses: tuple[int, ...], itemsize: int) -> bool:
    return math.gcd(16, *addresses) == 16 and max(_positions(addresses, itemsize)[0]) < MOST_POSITIONS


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
