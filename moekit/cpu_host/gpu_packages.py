"""Transformer Engine and Apex. Megatron uses them if it can import them, and they run only on a GPU."""

import functools
import sys
from importlib.machinery import PathFinder

PACKAGES = {"transformer_engine": "Transformer Engine", "apex": "Apex"}
# Megatron also imports their compiled parts by name.
_EXTENSIONS = (
    "transformer_engine_torch",
    "amp_C",
    "fused_layer_norm_cuda",
    "fused_weight_gradient_mlp_cuda",
)


def has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0  # `is_available` would start CUDA, and so fix CUDA_VISIBLE_DEVICES


@functools.cache
def hide_without_gpu() -> list[str]:
    """Make them look uninstalled if there is no GPU, and return the names of those that this hid."""
    if has_gpu():
        return []
    sys.modules.update(dict.fromkeys([*PACKAGES, *_EXTENSIONS]))  # type: ignore[arg-type]  # None bars an import
    return [name for module, name in PACKAGES.items() if PathFinder.find_spec(module)]
