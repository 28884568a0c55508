"""The GEMMs' tile shapes, by architecture. They are fixed, so nothing is tuned at run time.

Each set compiles without register spills and within its cards' shared memory. None has been timed on a GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moekit.kernels.cases import allows_tf32

ALL_REGISTERS = 255  # given no limit, ptxas sets a low one for a small kernel, and spills to keep it


class Tile(NamedTuple):
    """One program computes `rows` × `columns` of a product, in steps of `inner`."""

    rows: int
    columns: int
    inner: int
    warps: int
    stages: int

    def options(self, operand: Tensor) -> dict[str, object]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "INNER": self.inner}
        compiler = {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": ALL_REGISTERS if self.rows < 128 else None,
        }
        return {**sizes, "PRECISION": precision(operand.dtype), **compiler}


class Tiling(NamedTuple):
    """The first three walk one table of row tiles, so they must agree on `rows`."""

    up: Tile
    project: Tile
    down_backward: Tile  # narrower, since its last step holds parts of Z beside the product
    weight_gradient: Tile  # deeper, since looking up the rows to gather takes a stage


_SIXTEEN_BIT = {
    80: Tiling(Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 3), Tile(128, 64, 64, 8, 4), Tile(128, 128, 32, 8, 5)),
    89: Tiling(Tile(128, 128, 32, 8, 4), Tile(128, 128, 32, 8, 4), Tile(128, 64, 32, 8, 4), Tile(128, 128, 32, 8, 5)),
    90: Tiling(Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 4), Tile(128, 256, 64, 8, 5)),
    100: Tiling(Tile(128, 256, 64, 8, 4), Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 8, 4), Tile(128, 256, 64, 8, 5)),
}
# fp32 is split into two TF32 parts, which takes registers.
_FP32 = Tiling(Tile(64, 64, 32, 4, 3), Tile(64, 64, 32, 4, 3), Tile(64, 32, 32, 4, 3), Tile(64, 64, 32, 4, 3))
# Unless sizes are multiples of 16, Triton loads elements one by one, with a pointer for each.
_UNALIGNED = Tiling(Tile(64, 32, 16, 4, 2), Tile(64, 32, 16, 4, 2), Tile(64, 32, 16, 4, 2), Tile(64, 32, 16, 4, 2))


def choose_tiling(x: Tensor, width: int, aligned: bool = True) -> Tiling:
    """For tokens `x` [T, H] and experts of width F, whose matrices may not be `aligned` in memory."""
    if x.shape[1] % 16 or width % 16 or not aligned:
        return _UNALIGNED
    if x.dtype == torch.float32:
        return _FP32
    # sm89's tiles fit in 99 KiB of shared memory, which every card from sm80 on has.
    return _SIXTEEN_BIT.get(architecture(x.device), _SIXTEEN_BIT[89])


def architecture(device: torch.device) -> int:
    if device.type != "cuda":
        return 80  # the interpreter takes any
    major, minor = torch.cuda.get_device_capability(device)
    return 100 if major == 10 else 10 * major + minor


def precision(dtype: torch.dtype) -> str:
    """Three TF32 products give nearly fp32's accuracy. One is used only where torch's own GEMMs would use it."""
    return "tf32x3" if dtype == torch.float32 and not allows_tf32() else "tf32"
