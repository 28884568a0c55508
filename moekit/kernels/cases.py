"""Small stand-ins for real calls, on which triton/checks.py compares the kernels with their twins.

A case keeps what Triton specialises a kernel on, so that the check runs the machine code that the call will.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from moekit.distributed.placement import ExpertPlacement
from moekit.kernels.activations import Activation
from moekit.kernels.operands import Call, Needs, dtype_of, shape_of_one
from moekit.kernels.routing import TopKRule
from moekit.kernels.triton.choice import choose_tiling
from moekit.kernels.triton.tiles import UNALIGNED, Tiling, allows_tf32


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
    tiling: Tiling | None = None  # if unset, the default for many rows
    rank: int = 0  # of the adapters

    @classmethod
    def like(cls, call: Call, keep_z: bool, needs: Needs | None) -> Self:
        weight1, weight2, bias1, bias2 = call.experts
        into = None if needs is None else needs.into2 if needs.into1 is None else needs.into1
        hidden, width = shape_of_one(weight2)
        tiling = choose_tiling(call, needs)
        parameter_dtype = (needs and needs.parameter_dtype) or dtype_of(weight1)
        return cls(
            call.x.dtype,
            shrunk(hidden),
            shrunk(width),
            call.weights.shape[1],
            call.activation,
            biases=(bias1 is not None, bias2 is not None),
            per_expert=not isinstance(weight1, Tensor),
            transposed=(weight1[0].stride(1) != 1, weight2[0].stride(1) != 1),
            aligned=tiling is not UNALIGNED,
            parameter_dtype=None if parameter_dtype == call.x.dtype else parameter_dtype,
            keep_z=keep_z,
            backward=needs is not None,
            needs_g=needs is None or needs.g,
            main_grad=None if into is None else dtype_of(into),
            tf32=allows_tf32(),
            tiling=tiling,
            rank=shrunk(call.adapters.first.a.shape[1]) if call.adapters else 0,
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
        return cls(rows.dtype, shrunk(rows.shape[1]), slot_to_row.shape[1])


class Fp8Case(NamedTuple):
    dtype: torch.dtype
    width: int
    gathers: bool = True


class DispatchCase(NamedTuple):
    placement: ExpertPlacement
    k: int


class TotalsCase(NamedTuple):
    num_experts: int
    k: int
    num_losses: int
    has_load: bool = False
    padded: bool = False


Case = ExpertsCase | RoutingCase | SortingCase | RowsCase | Fp8Case | DispatchCase | TotalsCase


def shrunk(size: int) -> int:
    """Large enough to fill every kernel's pipeline, and with the same remainder by each tile's size."""
    return min(size, 512 + size % 128)
