"""A Mixture-of-Experts layer: router, all-to-all token dispatcher and fused experts.

Shapes throughout: T tokens, H hidden size, F expert width, E experts, k experts per token.
The Megatron-Core side is `moekit.megatron`, which is imported only when it is used.
"""

from typing import TYPE_CHECKING

from moekit import hf as hf  # light, so that `moekit.hf.register()` needs only `import moekit`
from moekit.io.lazy_imports import lazy_names

if TYPE_CHECKING:
    from moekit import checkpoint as checkpoint
    from moekit import megatron as megatron
    from moekit import sharding as sharding
    from moekit.config import MoEConfig
    from moekit.conversion.mlps import DenseMLP, register_mlp
    from moekit.conversion.moefy import moefy
    from moekit.conversion.storage import load_moefied, save_moefied
    from moekit.kernels.experts.op import expert_mlp
    from moekit.moe.block import MoEBlock
    from moekit.moe.experts import GroupedMLP, SequentialMLP
    from moekit.moe.layer import MoELayer
    from moekit.moe.state import distributed_state_dict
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
    "DenseMLP",
    "GroupedMLP",
    "LayerStats",
    "MoEBlock",
    "MoEConfig",
    "MoELayer",
    "Router",
    "Routing",
    "SequentialMLP",
    "collect_stats",
    "distributed_state_dict",
    "expert_mlp",
    "load_moefied",
    "moefy",
    "record_routing",
    "register_mlp",
    "replay_routing",
    "save_moefied",
    "set_aux_loss_scale",
    "update_expert_bias",
]

# Names load on first use, so that the command line can answer without waiting for torch.
_HOMES = {
    "DenseMLP": "conversion.mlps",
    "GroupedMLP": "moe.experts",
    "LayerStats": "router.statistics",
    "MoEBlock": "moe.block",
    "MoEConfig": "config",
    "MoELayer": "moe.layer",
    "Router": "router.router",
    "Routing": "router.router",
    "SequentialMLP": "moe.experts",
    "collect_stats": "router.controls",
    "distributed_state_dict": "moe.state",
    "expert_mlp": "kernels.experts.op",
    "load_moefied": "conversion.storage",
    "moefy": "conversion.moefy",
    "record_routing": "router.controls",
    "register_mlp": "conversion.mlps",
    "replay_routing": "router.controls",
    "save_moefied": "conversion.storage",
    "set_aux_loss_scale": "router.controls",
    "update_expert_bias": "router.controls",
}
__getattr__, __dir__ = lazy_names(globals(), _HOMES, packages=("checkpoint", "megatron", "sharding"))
