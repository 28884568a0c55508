"""Small stand-ins for real calls, on which triton/checks.py compares the kernels with their twins.

A case keeps what Triton specialises a kernel on, so that the check runs the machine code that the call will.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from moekit.kernels.activations import Activation
from moekit.kernels.operands import Call, Needs, PerExpert
from moekit.kernels.routing import TopKRule


class ExpertsCase(NamedTuple):
    dtype: torch.dtype
    hidden: int
    width: int
    k: int = 2
    activation: Activation = Activation("silu", gated=True)
    biases: tuple[bool, bool] = (False, False)
    per_expert: bool = False
    transposed: tuple[bool, bool] = (False, False)  # whether weight1 and weight2 are stored column by column
    aligned: bool = True
    parameter_dtype: torch.dtype | None = None  # if autocast makes it differ
    keep_z: bool = True
    backward: bool = False
    needs_g: bool = True
    main_grad: torch.dtype | None = None
    tf32: bool = False  # torch's setting, which the kernels read for themselves

    @classmethod
    def like(cls, call: Call, keep_z: bool, needs: Needs | None) -> Self:
        weight1, weight2, bias1, bias2 = call.experts
        into = needs and (needs.into1 or needs.into2)
        hidden, width = weight2[0].shape
        return cls(
            call.x.dtype,
            _shrunk(hidden),
            _shrunk(width),
            call.weights.shape[1],
            call.activation,
            biases=(bias1 is not None, bias2 is not None),
            per_expert=not isinstance(weight1, Tensor),
            transposed=(weight1[0].stride(1) != 1, weight2[0].stride(1) != 1),
            aligned=is_aligned(weight1) and is_aligned(weight2),
            parameter_dtype=None if weight1[0].dtype == call.x.dtype else weight1[0].dtype,
            keep_z=keep_z,
            backward=needs is not None,
            needs_g=needs is None or needs.g,
            main_grad=into[0].dtype if into else None,
            tf32=allows_tf32(),
        )


class RoutingCase(NamedTuple):
    dtype: torch.dtype
    num_experts: int
    rule: TopKRule
    padded: bool = False
    biased: bool = False


class SortingCase(NamedTuple):
    dtype: torch.dtype


class RowsCase(NamedTuple):
    dtype: torch.dtype
    width: int
    k: int

    @classmethod
    def like(cls, rows: Tensor, slot_to_row: Tensor) -> Self:
        return cls(rows.dtype, _shrunk(rows.shape[1]), slot_to_row.shape[1])


Case = ExpertsCase | RoutingCase | SortingCase | RowsCase


def is_aligned(matrices: PerExpert) -> bool:
    """Whether every row, or every column, starts at a multiple of 16 elements. Only then are loads wide."""
    tensors = [matrices] if isinstance(matrices, Tensor) else matrices
    starts = (tensor.storage_offset() for tensor in tensors)
    *strides, least = sorted(tensors[0].stride(), reverse=True)
    return least == 1 and not any(number % 16 for number in (*strides, *starts))


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _shrunk(size: int) -> int:
    """Large enough to fill every kernel's pipeline, and with the same remainder by each tile's size."""
    return min(size, 512 + size % 128)
