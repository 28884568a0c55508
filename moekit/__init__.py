"""A Mixture-of-Experts layer: router, all-to-all token dispatcher and fused experts.

Shapes throughout: T tokens, H hidden size, F expert width, E experts, k experts per token.
The Megatron-Core side is `moekit.megatron`, which is imported only when it is used.
"""

from typing import TYPE_CHECKING

from moekit.io.lazy_imports import lazy_names

if TYPE_CHECKING:
    from moekit import checkpoint as checkpoint
    from moekit import hf as hf
    from moekit import megatron as megatron
    from moekit import sharding as sharding
    from moekit.config import MoEConfig as MoEConfig
    from moekit.conversion.mlps import DenseMLP as DenseMLP
    from moekit.conversion.mlps import register_mlp as register_mlp
    from moekit.conversion.moefy import moefy as moefy
    from moekit.conversion.storage import load_moefied as load_moefied
    from moekit.conversion.storage import save_moefied as save_moefied
    from moekit.kernels.experts.op import expert_mlp as expert_mlp
    from moekit.moe.block import MoEBlock as MoEBlock
    from moekit.moe.experts import GroupedMLP as GroupedMLP
    from moekit.moe.experts import SequentialMLP as SequentialMLP
    from moekit.moe.layer import MoELayer as MoELayer
    from moekit.moe.state import distributed_state_dict as distributed_state_dict
    from moekit.router.controls import collect_stats as collect_stats
    from moekit.router.controls import record_routing as record_routing
    from moekit.router.controls import replay_routing as replay_routing
    from moekit.router.controls import set_aux_loss_scale as set_aux_loss_scale
    from moekit.router.controls import update_expert_bias as update_expert_bias
    from moekit.router.router import Router as Router
    from moekit.router.router import Routing as Routing
    from moekit.router.statistics import LayerStats as LayerStats
else:  # they load on first use, so that the command line can answer without waiting for torch
    __all__, __getattr__, __dir__ = lazy_names(globals())

__version__ = "0.1.0"
