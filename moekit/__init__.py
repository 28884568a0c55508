"""A Mixture-of-Experts layer: router, all-to-all token dispatcher and fused experts.

Shapes throughout: T tokens, H hidden size, F expert width, E experts, k experts per token.
The Megatron-Core side is `moekit.megatron`, which this module does not import.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moekit.config import MoEConfig
    from moekit.kernels.fused import expert_mlp
    from moekit.moe.experts import GroupedMLP, SequentialMLP
    from moekit.moe.layer import MoELayer
    from moekit.router.controls import (
        collect_stats,
        record_routing,
        replay_routing,
        set_aux_loss_scale,
        update_expert_bias,
    )
    from moekit.router.router import Router, Routing
    from moekit.router.statistics import LayerStats

__version__ = "0.1.0"

__all__ = [
    "GroupedMLP",
    "LayerStats",
    "MoEConfig",
    "MoELayer",
    "Router",
    "Routing",
    "SequentialMLP",
    "collect_stats",
    "expert_mlp",
    "record_routing",
    "replay_routing",
    "set_aux_loss_scale",
    "update_expert_bias",
]

# Names load on first use, so that the command line can answer without waiting for torch.
_HOMES = {
    "GroupedMLP": "moe.experts",
    "LayerStats": "router.statistics",
    "MoEConfig": "config",
    "MoELayer": "moe.layer",
    "Router": "router.router",
    "Routing": "router.router",
    "SequentialMLP": "moe.experts",
    "collect_stats": "router.controls",
    "expert_mlp": "kernels.fused",
    "record_routing": "router.controls",
    "replay_routing": "router.controls",
    "set_aux_loss_scale": "router.controls",
    "update_expert_bias": "router.controls",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'moekit' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"moekit.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
