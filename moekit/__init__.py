"""A Mixture-of-Experts layer: router, all-to-all token dispatcher and fused experts.

Shapes throughout: T tokens, H hidden size, F expert width, E experts, k experts per token.
The Megatron-Core side is `moekit.megatron`, which this module does not import.
"""

from moekit.config import MoEConfig
from moekit.kernels.fused import expert_mlp
from moekit.moe.experts import GroupedMLP, SequentialMLP
from moekit.moe.layer import MoELayer
from moekit.router.router import Router, Routing, collect_stats, set_aux_loss_scale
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
    "set_aux_loss_scale",
]
