"""How a kernel finds an expert's tensor, whether the experts' tensors are stacked or lie anywhere in memory."""

import math
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels import eager
from moekit.kernels.experts.operands import PerExpert, as_stacked


class Stack(NamedTuple):
    """Expert e's tensor starts `step · table[e]` elements from `base`, or `step · e` without a table.

    Triton notes which integer arguments are multiples of 16, so such a step keeps the loads wide.
    """

    base: Tensor | None  # None for no tensors. Triton 3.6 cannot compare a tuple itself with None
    table: Tensor | None  # [E] int64
    step: int
    row_stride: int
    column_stride: int  # 0 for a bias


class Located(list):
    """Per-expert tensors of one dtype and with equal strides. It serves one pass, since they may then move."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__(tensors)
        self.addresses = tuple(map(Tensor.data_ptr, self))


NO_TENSORS = Stack(None, None, 0, 0, 0)
MOST_POSITIONS = 0x7FFF0000  # that a TMA descriptor's first dimension counts


def locate(tensors: PerExpert, dtype: torch.dtype) -> PerExpert:
    """Per-expert tensors as `Located`, if a kernel can read them in `dtype` where they lie. Others stay as they are."""
    if isinstance(tensors, (Located, Tensor)) or set(map(attrgetter("dtype"), tensors)) != {dtype}:
        return tensors
    if not all(map(Tensor.is_contiguous, tensors)) and len(set(map(Tensor.stride, tensors))) > 1:
        return tensors
    return Located(tensors)


def _first_and_addresses(matrices: PerExpert) -> tuple[Tensor, tuple[int, ...]]:
    if isinstance(matrices, Located):
        return matrices[0], matrices.addresses
    tensors = [matrices] if isinstance(matrices, Tensor) else matrices
    return tensors[0], tuple(map(Tensor.data_ptr, tensors))


def is_aligned(matrices: PerExpert) -> bool:
    """Whether every row, or every column, starts at a multiple of 16 elements. Only then are loads wide."""
    first, addresses = _first_and_addresses(matrices)
    least, *strides = sorted(first.stride())
    unit = 16 * first.element_size()
    return least == 1 and math.gcd(16, *strides) == 16 and math.gcd(unit, *addresses) == unit


def stack_of(tensors: PerExpert | None, dtype: torch.dtype, transposed: bool = False) -> Stack:
    """Copies only to change the dtype, as autocast asks, or if the experts' strides differ."""
    if tensors is None:
        return NO_TENSORS
    tensors = locate(tensors, dtype)
    if isinstance(tensors, Located):
        table, step, lowest = table_of(tensors)
        base = tensors[lowest]
        strides = list(base.stride())
    else:
        base = as_stacked(tensors, dtype)
        table = None
        step, *strides = base.stride()
    row_stride, column_stride = [*strides, 0][:2]
    if transposed:
        row_stride, column_stride = column_stride, row_stride
    return Stack(base, table, step, row_stride, column_stride)


def table_of(tensors: Located) -> tuple[Tensor, int, int]:
    """The table, the step, and which tensor is the base.

    A table is kept under the addresses that it holds, so a tensor that has moved gets another.

    It is also kept by stream, which orders its upload and its release with the kernels that read it.
    """
    device = tensors[0].device
    if eager.may_be_captured(device):  # then the upload has to be in the graph, and the table in the graph's memory
        return _upload.__wrapped__(tensors.addresses, tensors[0].element_size(), device)
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    return _upload(tensors.addresses, tensors[0].element_size(), device, stream)


@lru_cache(4096)  # a layer has up to six
def _upload(
    addresses: tuple[int, ...], itemsize: int, device: torch.device, stream: int = 0
) -> tuple[Tensor, int, int]:
    """From pinned memory the copy does not wait, and torch keeps that memory for good if a CUDA graph captures it."""
    positions, step = _positions(addresses, itemsize)
    table = torch.tensor(positions, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True), step, positions.index(0)


def _positions(addresses: tuple[int, ...], itemsize: int) -> tuple[list[int], int]:
    """Counted from the lowest address, in the longest step that serves, since TMA counts from 0 to `MOST_POSITIONS`."""
    lowest = min(addresses)
    offsets = [(address - lowest) // itemsize for address in addresses]
    step = math.gcd(2**20, *offsets)
    return [offset // step for offset in offsets], step


def tma_reaches(matrices: PerExpert) -> bool:
    """Whether one descriptor can address them all: row by row, aligned, and not too far from each other."""
    first, addresses = _first_and_addresses(matrices)
    *strides, last = first.stride()
    is_dense = last == 1 and all(stride and stride % 16 == 0 for stride in strides)
    return is_dense and _are_in_reach(addresses, first.element_size())


@lru_cache(4096)
def _are_in_reach(addresses: tuple[int, ...], itemsize: int) -> bool:
    return math.gcd(16, *addresses) == 16 and max(_positions(addresses, itemsize)[0]) < MOST_POSITIONS
