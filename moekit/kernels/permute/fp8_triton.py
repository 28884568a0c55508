"""Gather and quantise in one launch, and restore in another. The twins, and the format, are in fp8.py.

e4m3 is made from integer operations, since Triton has no such type on sm80, and its interpreter misrounds it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.kernels.launch import cdiv, constants, launch, rounded
from moekit.kernels.permute import fp8

_ROWS = tl.constexpr(16)  # per program, of one tile each
_TILE = tl.constexpr(fp8.TILE)
_NOT_FINITE = tl.constexpr(fp8.NOT_FINITE)
_LEAST_EXPONENT = tl.constexpr(fp8.LEAST_EXPONENT)
_CARRY_ABOVE_448 = tl.constexpr(fp8.CARRY_ABOVE_448)
_BIAS_GAP = tl.constexpr((127 - 7) << 3)  # between fp32's exponent and e4m3's, in the place of the latter


def quantise_rows(tokens: Tensor, row_to_token: Tensor | None) -> Tensor:
    count = len(tokens if row_to_token is None else row_to_token)
    width = tokens.shape[1]
    out = tokens.new_empty(count, fp8.row_bytes(width), dtype=torch.uint8)
    index = None if row_to_token is None else row_to_token.contiguous()
    launch(_quantise_rows, _programs(count, width), out, tokens.contiguous(), index, count, width, out.shape[1])
    return out


def restore_rows(rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    count, row_bytes = rows.shape
    out = rows.new_empty(count, width, dtype=dtype)
    limit = constants(top=fp8.largest_value(dtype))
    launch(_restore_rows, _programs(count, width), out, rows.contiguous(), count, width, row_bytes, limit)
    return out


def _programs(count: int, width: int) -> int:
    return cdiv(count, _ROWS.value) * fp8.num_tiles(width)


@triton.jit
def _own_block(width: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, its tile, and that tile's columns."""
    tiles = tl.cdiv(width, _TILE)
    rows = (tl.program_id(0) // tiles).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    tile = tl.program_id(0) % tiles
    return rows, tile, tile * _TILE + tl.arange(0, _TILE)[None, :]


@triton.jit(do_not_specialize=["count"])
def _quantise_rows(
    out: tl.tensor,
    tokens: tl.tensor,
    row_to_token: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
) -> None:
    rows, tile, columns = _own_block(width)
    real = (rows < count) & (columns < width)
    sources = rows
    if row_to_token is not None:
        sources = tl.load(row_to_token + rows, rows < count, other=0).to(tl.int64)
    values = tl.load(tokens + sources * width + columns, real, other=0).to(tl.float32)

    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    finite = largest >> 23 != _NOT_FINITE
    exponents = tl.maximum(((tl.where(finite, largest, 0) + _CARRY_ABOVE_448) >> 23) - 8, _LEAST_EXPONENT)
    scaled = tl.where(finite, values, 0.0) * _power_of_two(254 - exponents)

    out += rows * row_bytes
    tl.store(out + columns, _to_e4m3(scaled), real)
    tl.store(out + width + tile, tl.where(finite, exponents, _NOT_FINITE).to(tl.uint8), rows < count)
    spare = width + tl.cdiv(width, _TILE) + tl.arange(0, 16)[None, :]
    tl.store(out + spare, 0, (rows < count) & (spare < tl.where(tile == 0, row_bytes, 0)))


@triton.jit(do_not_specialize=["count"])
def _restore_rows(
    out: tl.tensor, source: tl.tensor, count: tl.tensor, width: tl.tensor, row_bytes: tl.tensor, C: tl.constexpr
) -> None:
    rows, tile, columns = _own_block(width)
    real = (rows < count) & (columns < width)
    source += rows * row_bytes
    codes = tl.load(source + columns, real, other=0).to(tl.int32)
    exponents = tl.load(source + width + tile, rows < count, other=0).to(tl.int32)
    sizes = tl.minimum(_from_e4m3(codes & 0x7F) * _power_of_two(exponents), C.top)
    bits = sizes.to(tl.int32, bitcast=True) | (0 - (codes >> 7)) & -0x80000000
    values = tl.where(exponents == _NOT_FINITE, 0x7FC00000, bits).to(tl.float32, bitcast=True)
    tl.store(out + rows * width + columns, rounded(values, out), real)


@triton.jit
def _to_e4m3(values: tl.tensor) -> tl.tensor:
    """fp32 values up to 448 in size, to the nearest code. A tie goes to the even one."""
    sizes = tl.abs(values)
    bits = sizes.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - _BIAS_GAP
    subnormal = (sizes + 16384.0).to(tl.int32, bitcast=True) & 0xFF  # beside 2¹⁴, fp32 has e4m3's least step
    signs = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(sizes < 0.015625, subnormal, normal) | signs).to(tl.uint8)


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Codes without their sign."""
    return tl.where(
        codes < 8, codes.to(tl.float32) * 0.001953125, ((codes + _BIAS_GAP) << 20).to(tl.float32, bitcast=True)
    )


@triton.jit
def _power_of_two(exponents: tl.tensor) -> tl.tensor:
    return (exponents << 23).to(tl.float32, bitcast=True)
