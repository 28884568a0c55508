"""What a call gets from this back end: its tiles, and the check on first use. Each is found once for a kind of call.

The tiles are those that `moekit tune` has stored for the card and the shape, or else the defaults.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels import backends
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.operands import Call, Needs, PerExpert, dtype_of, shape_of_one
from moekit.kernels.experts.triton import tiles, tuned
from moekit.kernels.experts.triton.stack import is_aligned, tma_reaches
from moekit.kernels.experts.triton.tiles import Tiling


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

    @property
    def tiles_file(self) -> Path | None:
        """The file that the tiles are from, for the warning if the check fails."""
        return tuned.path() if tuned.is_stored(self.tiling) else None


_CHECKED = backends.TritonChoice("experts.triton.passes", lambda case: case)


def may_run(call: Call, backend: str, keep_z: bool, needs: Needs | None, tiling: Tiling) -> bool:
    """Whether the kernels may run this call with these tiles."""
    weight1, weight2, bias1, bias2 = call.experts
    x = call.x
    into = None if needs is None else needs.into2 if needs.into1 is None else needs.into1
    hidden, width = shape_of_one(weight2)
    parameter_dtype = (needs and needs.parameter_dtype) or dtype_of(weight1)
    case = ExpertsCase(
        x.dtype,
        hidden,
        width,
        k=call.weights.shape[1],
        activation=call.activation,
        biases=(bias1 is not None, bias2 is not None),
        per_expert=not isinstance(weight1, Tensor),
        transposed=(_is_transposed(weight1), _is_transposed(weight2)),
        aligned=tiling is not tiles.UNALIGNED,
        parameter_dtype=None if parameter_dtype == x.dtype else parameter_dtype,
        keep_z=keep_z,
        backward=needs is not None,
        needs_g=needs is None or needs.g,
        main_grad=None if into is None else dtype_of(into),
        tf32=x.dtype == torch.float32 and tiles.allows_tf32(),
        tiling=tiling,
        rank=call.adapters.first.a.shape[1] if call.adapters else 0,
    )
    return _CHECKED[backend, x.device, case] is not None


def _is_transposed(matrices: PerExpert) -> bool:
    return (matrices if isinstance(matrices, Tensor) else matrices[0]).stride(-1) != 1


def choose_tiling(call: Call, needs: Needs | None = None) -> Tiling:
    """For forward or, given `needs`, for backward."""
    weight1, weight2, _, _ = call.experts
    hidden, width = shape_of_one(weight2)
    if hidden % 16 or width % 16 or not (is_aligned(weight1) and is_aligned(weight2)):
        return tiles.UNALIGNED
    if call.batch_invariant and needs is None:
        return tiles.fixed_tiling(call.x.device, call.x.dtype)
    load = rows_per_expert(call.permutation.row_to_slot.numel(), call.permutation.group_ends.numel())
    fastest, portable = _choose(call.x.device, call.x.dtype, hidden, width, call.activation.gated, load)
    return fastest if fastest is portable or _hopper_takes(call, needs) else portable


def _hopper_takes(call: Call, needs: Needs | None) -> bool:
    """docs/backends.md lists these limits."""
    run = call.activation.interleave or 128
    if call.adapters or (run % 128 and 128 % run) or call.permutation.row_to_slot.numel() >= 2**30:
        return False
    main_grads = [each for each in (needs.into1, needs.into2) if each is not None] if needs else []
    if (needs and not needs.g) or any(dtype_of(each) != torch.float32 for each in main_grads):
        return False
    return all(map(tma_reaches, [*call.experts[:2], *main_grads]))


def rows_per_expert(num_rows: int, num_experts: int) -> int:
    """The mean, rounded up."""
    return -(-num_rows // num_experts)


@backends.chosen_once
def _choose(device: torch.device, dtype: torch.dtype, hidden: int, width: int, gated: bool, load: int) -> tuned.Entry:
    stored = tuned.find(tuned.Key.on(device, dtype, hidden, width, gated, load), device, dtype)
    default = tiles.default_tiling(tiles.architecture(device), dtype, load)
    return stored or tuned.Entry(default, default)
