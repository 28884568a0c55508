"""The quantised weights that models are released with, as tensors that are dequantised when they are read.

FP8 has a scale for each block of a matrix. MXFP4 packs two 4-bit values in a byte, and has a power of two for each 32.
Reading one expert of a stack dequantises no other.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moekit.checkpoint.model.names import some
from moekit.checkpoint.model.tiled import Tiled, stack
from moekit.io.messages import RunError

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a value's low three bits. The fourth is its sign
_FP4_BYTES_PER_SCALE = 16


def dequantised(
    stored: Mapping[str, Tiled], settings: Any, dtype: torch.dtype, label: object
) -> tuple[dict[str, Tiled], list[str]]:
    """`settings` are the config's `quantization_config`. Returns notes too."""
    tensors = dict(stored)
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method == "fp8" and _is_block(block := settings.get("weight_block_size")):
        changed = _replace_fp8(tensors, block, dtype)
    elif method == "mxfp4":
        changed = _replace_mxfp4(tensors, dtype)
    elif settings:
        raise RunError(
            f"{label} has quantization_config {json.dumps(settings):.200}, but only fp8 with a weight_block_size and "
            "mxfp4 are dequantised."
        )
    else:
        changed = 0
    if left := [key for key, each in tensors.items() if each.dtype.itemsize == 1 or not each.dtype.is_floating_point]:
        raise RunError(f"{some(left)} is quantised, but lacks its scales, or its quantization_config in {label}.")
    kind = str(dtype).removeprefix("torch.")
    note = f"{changed:,} {method} tensors are dequantised to {kind}. The way back does not quantise them again."
    return tensors, [note] if changed else []


def _is_block(size: Any) -> bool:
    return isinstance(size, list) and len(size) == 2 and all(type(each) is int and each > 0 for each in size)


def _replace_fp8(tensors: dict[str, Tiled], block: list[int], dtype: torch.dtype) -> int:
    keys = [key for key, each in tensors.items() if each.dtype == torch.float8_e4m3fn and f"{key}_scale_inv" in tensors]
    for key in keys:
        values = tensors[key]
        scales = tensors.pop(f"{key}_scale_inv")
        blocks = (-(-size // each) for size, each in zip(values.shape[-2:], block, strict=False))
        if len(values.shape) not in (2, 3) or scales.shape != (*values.shape[:-2], *blocks):
            raise RunError(f"{key} is {list(values.shape)}, so {list(scales.shape)} scales do not fit {block} blocks.")
        if not scales.dtype.is_floating_point:
            raise RunError(f"The scales of {key} are {scales.dtype}, but should be floating point.")
        tensors[key] = _from_fp8(values, scales, block, dtype)
    return len(keys)


def _from_fp8(values: Tiled, scales: Tiled, block: list[int], dtype: torch.dtype) -> Tiled:
    """The product is taken in fp32, and rounded once. The last block of either axis may be short."""
    if len(values.shape) == 3:
        return stack([_from_fp8(*own, block, dtype) for own in zip(values.unbind(), scales.unbind(), strict=True)])
    rows, columns = values.shape

    def load() -> Tensor:
        result = values.load().float()
        by_column = scales.load().float()[:, torch.arange(columns, device="cpu") // block[1]]
        for start, own in zip(range(0, rows, block[0]), by_column, strict=True):
            result[start : start + block[0]] *= own
        return result.to(dtype)

    return Tiled.lazy(values.shape, dtype, load)


def _replace_mxfp4(tensors: dict[str, Tiled], dtype: torch.dtype) -> int:
    stems = [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]
    keys = [stem for stem in stems if f"{stem}_scales" in tensors and stem not in tensors]
    for key in keys:
        blocks = tensors.pop(f"{key}_blocks")
        scales = tensors.pop(f"{key}_scales")
        fits = len(scales.shape) == 3 and scales.numel and blocks.shape == (*scales.shape, _FP4_BYTES_PER_SCALE)
        if not fits or {blocks.dtype, scales.dtype} != {torch.uint8}:
            raise RunError(
                f"{key} has {list(blocks.shape)} blocks of {blocks.dtype} and {list(scales.shape)} scales of "
                f"{scales.dtype}, but MXFP4 has {_FP4_BYTES_PER_SCALE} bytes for each byte of scale."
            )
        tensors[key] = stack([_from_mxfp4(*own, dtype) for own in zip(blocks.unbind(), scales.unbind(), strict=True)])
    return len(keys)


def _from_mxfp4(blocks: Tiled, scales: Tiled, dtype: torch.dtype) -> Tiled:
    """One expert's matrix. It is packed as [out, in], and returned as [in, out], as the model has it."""
    rows, groups, size = blocks.shape

    def load() -> Tensor:
        magnitudes = torch.tensor(_FP4_MAGNITUDES, device="cpu")
        values = torch.cat([magnitudes, -magnitudes])
        pairs = torch.cartesian_prod(values, values).flip(1)  # by byte, with the low half first
        result = torch.nn.functional.embedding(blocks.load().int(), pairs).flatten(2)
        result *= scales.load().view(torch.float8_e8m0fnu).float().unsqueeze(2)
        return result.flatten(1).to(dtype).t()

    return Tiled.lazy((groups * size * 2, rows), dtype, load)
