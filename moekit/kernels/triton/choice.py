"""Which tiles a call gets: those that `moekit tune` has stored for its card and shape, or else the defaults."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from moekit.kernels.operands import Call, Needs, PerExpert, dtype_of, shape_of_one
from moekit.kernels.triton import tiles, tuned


def choose_tiling(call: Call, needs: Needs | None = None) -> tiles.Tiling:
    """For forward or, given `needs`, for backward."""
    weight1, weight2, _, _ = call.experts
    hidden, width = shape_of_one(weight2)
    if hidden % 16 or width % 16 or not (is_aligned(weight1) and is_aligned(weight2)):
        return tiles.UNALIGNED
    load = rows_per_expert(call.permutation.row_to_slot.numel(), call.permutation.group_ends.numel())
    fastest, portable = _choose(call.x.device, call.x.dtype, hidden, width, call.activation.gated, load)
    return fastest if fastest is portable or _hopper_takes(call, needs) else portable


def _hopper_takes(call: Call, needs: Needs | None) -> bool:
    """docs/backends.md lists these limits."""
    from moekit.kernels.triton.stack import tma_reaches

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


@lru_cache(4096)
def _choose(device: torch.device, dtype: torch.dtype, hidden: int, width: int, gated: bool, load: int) -> tuned.Entry:
    stored = tuned.find(tuned.Key.on(device, dtype, hidden, width, gated, load), device, dtype)
    default = tiles.default_tiling(tiles.architecture(device), dtype, load)
    return stored or tuned.Entry(default, default)


def is_aligned(matrices: PerExpert) -> bool:
    """Whether every row, or every column, starts at a multiple of 16 elements. Only then are loads wide."""
    tensors = [matrices] if isinstance(matrices, Tensor) else matrices
    least, *strides = sorted(tensors[0].stride())
    return least == 1 and math.gcd(16, *strides, *map(Tensor.storage_offset, tensors)) == 16
