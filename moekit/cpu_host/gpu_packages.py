"""Transformer Engine and Apex. Megatron uses them if it can import them, and they run only on a GPU."""

import functools
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

# Megatron also imports Apex's compiled parts by name.
_HIDDEN = ("apex", "amp_C", "fused_layer_norm_cuda", "fused_weight_gradient_mlp_cuda")


def has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0  # `is_available` would start CUDA, and so fix CUDA_VISIBLE_DEVICES


@functools.cache
def replace_without_gpu() -> list[str]:
    """If there is no GPU, stand in for Transformer Engine, installed or not, and hide Apex. Returns what was done."""
    if has_gpu():
        return []
    from moekit.cpu_host.transformer_engine import StandIn

    sys.meta_path.insert(0, StandIn())
    sys.modules.update(dict.fromkeys(_HIDDEN))  # type: ignore[arg-type]  # None bars an import
    return ["Transformer Engine's modules in plain torch", *["Apex hidden"] * bool(PathFinder.find_spec("apex"))]


class ReplaceOnImport(MetaPathFinder):
    """For a script that imports Transformer Engine before Megatron."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "transformer_engine" or not replace_without_gpu():
            return None
        from moekit.cpu_host.transformer_engine import StandIn

        return StandIn().find_spec(name, path)
