"""The GEMMs' tile shapes: the defaults for each architecture, and the candidates for tuning.

Each default compiles without register spills and within its cards' shared memory. None has been timed on a GPU.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import torch

ALL_REGISTERS = 255  # given no limit, ptxas sets a low one for a small kernel, and spills to keep it
HALF_AN_SM = 128  # registers for each thread of 8 warps. With two blocks on an SM, each hides the other's epilogue


class Tile(NamedTuple):
    """A program computes `rows` × `columns` of a product at a time, in steps of `inner`."""

    rows: int
    columns: int
    inner: int
    warps: int
    stages: int
    registers: int = ALL_REGISTERS

    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}

    def programs_at_once(self, device: torch.device) -> int:
        """As far as each SM's 2¹⁶ registers allow."""
        return count_sms(device) * (2**16 // (32 * self.warps * self.registers))


class HopperTile(NamedTuple):
    """For the kernels in hopper/, which are no default until they have passed on a GPU. It has 128 rows."""

    columns: int
    stages: int
    pingpong: bool  # whether the two warp groups that multiply take alternate tiles, or share each
    chunk: int  # the columns of one store
    buffers: int = 2  # through which each group stores. `down_backward` has its own number

    @property
    def rows(self) -> int:
        return 128

    def programs_at_once(self, device: torch.device) -> int:
        return count_sms(device)


AnyTile = Tile | HopperTile


class Tiling(NamedTuple):
    """A tile for each of the six GEMMs. The first four walk a table of row tiles, so they must agree on `rows`."""

    up: AnyTile
    down: AnyTile
    down_backward: AnyTile  # narrower, since its last step holds parts of Z beside the product
    dx: AnyTile
    dw1: AnyTile  # deeper, since looking up the rows to gather takes a stage
    dw2: AnyTile

    def on_hopper(self) -> list[str]:
        """The GEMMs that run on Hopper's own kernels."""
        return [gemm for gemm, tile in self._asdict().items() if isinstance(tile, HopperTile)]


ROW_GEMMS = Tiling._fields[:4]


def _tiling(forward: Tile, down_backward: Tile, weight_gradient: Tile) -> Tiling:
    return Tiling(forward, forward, down_backward, forward, weight_gradient, weight_gradient)


_MANY_ROWS = {
    80: _tiling(Tile(128, 128, 64, 8, 3), Tile(128, 64, 64, 8, 4), Tile(128, 128, 32, 8, 5)),
    89: _tiling(Tile(128, 128, 32, 8, 4), Tile(128, 64, 32, 8, 4), Tile(128, 128, 32, 8, 5)),
    90: _tiling(
        Tile(128, 128, 64, 8, 3, HALF_AN_SM), Tile(128, 64, 64, 8, 4, HALF_AN_SM), Tile(128, 128, 64, 8, 5, HALF_AN_SM)
    ),
    100: _tiling(Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 8, 4), Tile(128, 256, 64, 8, 5)),
}
# With few rows for each expert, the time goes into reading weights. Narrow tiles put every SM to that.
_SOME_ROWS = _tiling(Tile(64, 128, 64, 4, 3), Tile(64, 64, 64, 4, 4), Tile(64, 128, 32, 4, 3))
_FEW_ROWS = _tiling(Tile(16, 64, 128, 4, 4), Tile(16, 64, 128, 4, 4), Tile(64, 128, 32, 4, 3))
# fp32 is split into two TF32 parts, which takes registers.
_FP32 = _tiling(Tile(64, 64, 32, 4, 3), Tile(64, 32, 32, 4, 3), Tile(64, 64, 32, 4, 3))
# Unless sizes are multiples of 16, Triton loads elements one by one, with a pointer for each.
UNALIGNED = _tiling(Tile(64, 32, 16, 4, 2), Tile(64, 32, 16, 4, 2), Tile(64, 32, 16, 4, 2))


def default_tiling(architecture: int, dtype: torch.dtype, rows_per_expert: int) -> Tiling:
    """The row tile is the smallest that most experts fit into, though their loads vary around `rows_per_expert`."""
    if dtype == torch.float32:
        return _FP32
    if rows_per_expert <= 8:
        return _FEW_ROWS
    return _SOME_ROWS if rows_per_expert <= 48 else _MANY_ROWS[architecture]


def fixed_tiling(device: torch.device, dtype: torch.dtype) -> Tiling:
    """For `batch_invariant_mode`'s forward pass, whatever the load and the tuning: another tile may add otherwise."""
    return default_tiling(architecture(device), dtype, rows_per_expert=2**31)


@cache
def architecture(device: torch.device) -> int:
    """One of those that have defaults. sm89's fit in 99 KiB of shared memory, which every card from sm80 on has."""
    if device.type != "cuda":
        return 89  # Triton's interpreter takes any portable tile, but cannot run Hopper's kernels
    major, minor = torch.cuda.get_device_capability(device)
    found = 100 if major == 10 else 10 * major + minor
    return found if found in _MANY_ROWS else 89


@cache
def count_sms(device: torch.device) -> int:
    if device.type != "cuda":
        return 6  # so that the interpreter's small inputs are both split and shared out
    return torch.cuda.get_device_properties(device).multi_processor_count


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def precision(dtype: torch.dtype) -> str:
    """Three TF32 products give nearly fp32's accuracy. One is used only where torch's own GEMMs would use it."""
    return "tf32x3" if dtype == torch.float32 and not allows_tf32() else "tf32"


# The candidates: what `moekit tune` tries beside the defaults. `make test-candidates` checks every one.

# Each with the architectures that have the shared memory and the registers for it.
_ALL = (80, 89, 90, 100)
_LARGE = (80, 90, 100)
_NEWER = (90, 100)

_SHORT = {
    Tile(16, 64, 128, 4, 4): _ALL,
    Tile(16, 128, 64, 4, 4): _ALL,
    Tile(64, 64, 64, 4, 4): _ALL,
}
_FORWARD = _SHORT | {
    Tile(64, 128, 64, 4, 3): _ALL,
    Tile(128, 128, 32, 8, 4): (80, 89),
    Tile(128, 128, 64, 8, 3): (80, 89, 100),
    Tile(128, 128, 64, 8, 3, HALF_AN_SM): (90,),
    Tile(128, 256, 64, 8, 4): _NEWER,
}
_DOWN_BACKWARD = _SHORT | {
    Tile(128, 64, 32, 8, 4): (80, 89),
    Tile(128, 64, 64, 8, 4): (80, 89),
    Tile(128, 64, 64, 8, 4, HALF_AN_SM): _NEWER,
    Tile(128, 128, 64, 8, 4): _NEWER,
}
_WEIGHT_GRADIENT = {
    Tile(64, 128, 32, 4, 3): _ALL,
    Tile(128, 128, 32, 8, 5): _ALL,
    Tile(128, 128, 64, 8, 5, HALF_AN_SM): _NEWER,
    Tile(128, 128, 64, 8, 7): _LARGE,
    Tile(128, 256, 64, 8, 5): _NEWER,
    Tile(128, 256, 64, 8, 7): _NEWER,
}
# Ping-pong and cooperative, each with as many stages as fit beside its staging buffers.
_HOPPER_FORWARD = [HopperTile(128, 6, True, 64), HopperTile(128, 5, True, 64, 4), HopperTile(256, 4, False, 64)]
_HOPPER_DOWN_BACKWARD = [HopperTile(128, 5, True, 32), HopperTile(128, 6, True, 16), HopperTile(256, 4, False, 16)]
_HOPPER_WEIGHT_GRADIENT = [HopperTile(128, 6, True, 32), HopperTile(256, 4, False, 32)]

_BY_GEMM: dict[str, tuple[Mapping[Tile, tuple[int, ...]], list[HopperTile]]] = {
    "up": (_FORWARD, _HOPPER_FORWARD),
    "down": (_FORWARD, _HOPPER_FORWARD),
    "down_backward": (_DOWN_BACKWARD, _HOPPER_DOWN_BACKWARD),
    "dx": (_FORWARD, _HOPPER_FORWARD),
    "dw1": (_WEIGHT_GRADIENT, _HOPPER_WEIGHT_GRADIENT),
    "dw2": (_WEIGHT_GRADIENT, _HOPPER_WEIGHT_GRADIENT),
}


def all_candidates(architecture: int, dtype: torch.dtype, gemm: str) -> list[AnyTile]:
    """For `gemm`, a field of `Tiling`. The defaults are among them, and Hopper's own come first."""
    if dtype == torch.float32:
        default = getattr(default_tiling(architecture, dtype, 1), gemm)
        return [default._replace(stages=stages) for stages in (3, 4)]
    portable, hopper = _BY_GEMM[gemm]
    fitting = [tile for tile, architectures in portable.items() if architecture in architectures]
    return [*(hopper if architecture == 90 else ()), *fitting]


def hopper_tiling(pingpong: bool) -> Tiling:
    """The first candidate of that kind for each GEMM."""
    return Tiling(*(next(tile for tile in hopper if tile.pingpong == pingpong) for _, hopper in _BY_GEMM.values()))


def worth_trying(architecture: int, dtype: torch.dtype, gemm: str, rows_per_expert: int) -> list[AnyTile]:
    """Without the row tiles that are the default only for a load four times as small or as large."""
    loads = (rows_per_expert // 4, rows_per_expert, rows_per_expert * 4)
    heights = {default_tiling(architecture, dtype, load).up.rows for load in loads}
    return [tile for tile in all_candidates(architecture, dtype, gemm) if gemm not in ROW_GEMMS or tile.rows in heights]
