"""Rows as FP8, for the network: e4m3 values, and a power-of-two scale for each tile of 128 channels.

A tile's scale is the smallest that brings its largest value down to 448, the top of e4m3. For example:

    values    [3, 0.1, -1.3]
    scale     2⁻⁷
    e4m3      [384, 13, -160]
    restored  [3, 0.1015625, -1.25]

A row travels as bytes: H values, then each scale's exponent as fp32 stores it, then zeros up to a multiple of 16.
A tile that has a NaN or an infinity comes back as all NaN, so that a loss scaler still sees an overflow.
A tracer sees the torch code. A plain call may get the kernels in fp8_triton.py.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels import backends, eager

TILE = 128
NOT_FINITE = 255  # in an exponent's place
# With this scale, e4m3's smallest value is still a normal fp32. A higher floor would erase small gradients.
LEAST_EXPONENT = 10
# Added to an fp32's bits, it carries into the exponent if the mantissa is above that of 448, which is 1.75 · 2⁸.
CARRY_ABOVE_448 = 2**21 - 1


class Fp8Case(NamedTuple):
    dtype: torch.dtype
    width: int
    gathers: bool = True


_TRITON = backends.TritonChoice("permute.fp8_triton", Fp8Case)


def num_tiles(width: int) -> int:
    return -(-width // TILE)


def row_bytes(width: int) -> int:
    return -(-(width + num_tiles(width)) // 16) * 16


def quantise_rows(tokens: Tensor, row_to_token: Tensor | None, backend: str = "cpu") -> Tensor:
    """[T, H] -> [R, row_bytes(H)] uint8, for the tokens that `row_to_token` [R] names, or for all."""
    width = tokens.shape[1]
    gathers = row_to_token is not None
    if eager.is_plain(tokens) and (kernels := _TRITON[backend, tokens.device, tokens.dtype, width, gathers]):
        return kernels.quantise_rows(tokens, row_to_token)
    tiles = _as_tiles(tokens.float())
    largest = tiles.abs().view(torch.int32).amax(2, keepdim=True)  # as integers, where a NaN is above infinity
    finite = largest >> 23 != NOT_FINITE
    exponents = (((largest * finite + CARRY_ABOVE_448) >> 23) - 8).clamp(min=LEAST_EXPONENT)
    values = (tiles * _power_of_two(254 - exponents)).masked_fill_(~finite, 0).to(torch.float8_e4m3fn)
    exponents = exponents.masked_fill(~finite, NOT_FINITE).to(torch.uint8)
    rows = torch.cat([values.view(torch.uint8).flatten(1)[:, :width], exponents.flatten(1)], dim=1)
    rows = F.pad(rows, (0, row_bytes(width) - rows.shape[1]))
    return rows if row_to_token is None else rows.index_select(0, row_to_token)


def restore_rows(rows: Tensor, width: int, dtype: torch.dtype, backend: str = "cpu") -> Tensor:
    """[R, row_bytes(H)] -> [R, H]. A value that was rounded up past the top of `dtype` stays finite."""
    if eager.is_plain(rows) and (kernels := _TRITON[backend, rows.device, dtype, width, True]):
        return kernels.restore_rows(rows, width, dtype)
    exponents = rows[:, width : width + num_tiles(width), None].int()
    scales = _power_of_two(exponents).masked_fill(exponents == NOT_FINITE, torch.nan)
    values = _as_tiles(rows[:, :width].view(torch.float8_e4m3fn).float()) * scales
    top = largest_value(dtype)
    return values.flatten(1)[:, :width].clamp(-top, top).to(dtype).contiguous()


def largest_value(dtype: torch.dtype) -> float:
    return min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)


def _as_tiles(rows: Tensor) -> Tensor:
    """[R, H] -> [R, tiles, TILE], filled up with zeros."""
    width = rows.shape[1]
    return F.pad(rows, (0, -width % TILE)).reshape(len(rows), num_tiles(width), TILE)


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents << 23).view(torch.float32)
