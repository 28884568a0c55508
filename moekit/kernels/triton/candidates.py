"""The tiles that `moekit tune` tries beside the defaults. `make test-candidates` checks every one."""

from collections.abc import Mapping

import torch

from moekit.kernels.triton.tiles import HALF_AN_SM, ROW_GEMMS, Tile, default_tiling

# Each with the architectures that have the shared memory, the registers and the TMA for it.
_ALL = (80, 89, 90, 100)
_LARGE = (80, 90, 100)
_WITH_TMA = (90, 100)

_SHORT = {
    Tile(16, 64, 128, 4, 4): _ALL,
    Tile(16, 128, 64, 4, 4): _ALL,
    Tile(64, 64, 64, 4, 4): _ALL,
}
_UP = _SHORT | {
    Tile(64, 128, 64, 4, 3): _ALL,
    Tile(128, 128, 32, 8, 4): (80, 89),
    Tile(128, 128, 64, 8, 3): (80, 89, 100),
    Tile(128, 128, 64, 8, 3, HALF_AN_SM): (90,),
    Tile(128, 256, 64, 8, 4): _WITH_TMA,
    Tile(128, 128, 64, 8, 4, persistent=True): _WITH_TMA,
}
_PROJECT = _UP | {Tile(128, 256, 64, 8, 3, persistent=True): (90,)}  # which has no registers left for an activation
_DOWN_BACKWARD = _SHORT | {
    Tile(128, 64, 32, 8, 4): (80, 89),
    Tile(128, 64, 64, 8, 4): (80, 89),
    Tile(128, 64, 64, 8, 4, HALF_AN_SM): _WITH_TMA,
    Tile(128, 128, 64, 8, 4): _WITH_TMA,
    Tile(128, 64, 64, 8, 4, persistent=True): _WITH_TMA,
}
_WEIGHT_GRADIENT = {
    Tile(64, 128, 32, 4, 3): _ALL,
    Tile(128, 128, 32, 8, 5): _ALL,
    Tile(128, 128, 64, 8, 5, HALF_AN_SM): _WITH_TMA,
    Tile(128, 128, 64, 8, 7): _LARGE,
    Tile(128, 256, 64, 8, 5): _WITH_TMA,
    Tile(128, 256, 64, 8, 7): _WITH_TMA,
}
_BY_GEMM: dict[str, Mapping[Tile, tuple[int, ...]]] = {
    "up": _UP,
    "down": _PROJECT,
    "down_backward": _DOWN_BACKWARD,
    "dx": _PROJECT,
    "dw1": _WEIGHT_GRADIENT,
    "dw2": _WEIGHT_GRADIENT,
}


def all_candidates(architecture: int, dtype: torch.dtype, gemm: str) -> list[Tile]:
    """For `gemm`, a field of `Tiling`. The defaults are among them."""
    if dtype == torch.float32:
        default = getattr(default_tiling(architecture, dtype, 1), gemm)
        return [default._replace(stages=stages) for stages in (3, 4)]
    return [tile for tile, architectures in _BY_GEMM[gemm].items() if architecture in architectures]


def worth_trying(architecture: int, dtype: torch.dtype, gemm: str, rows_per_expert: int) -> list[Tile]:
    """Without the row tiles that are the default only for a load four times as small or as large."""
    loads = (rows_per_expert // 4, rows_per_expert, rows_per_expert * 4)
    heights = {default_tiling(architecture, dtype, load).up.rows for load in loads}
    return [tile for tile in all_candidates(architecture, dtype, gemm) if gemm not in ROW_GEMMS or tile.rows in heights]
