"""The tiles that `moekit tune` tries beside the defaults. `make test-candidates` checks every one."""

from collections.abc import Mapping

import torch

from moekit.kernels.triton.tiles import HALF_AN_SM, ROW_GEMMS, AnyTile, HopperTile, Tile, Tiling, default_tiling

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
