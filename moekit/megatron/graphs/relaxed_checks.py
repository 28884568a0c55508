"""Two of `TransformerConfig`'s checks guard limits of Megatron's dispatchers, which moekit's does not have.

It wants dropped tokens for a CUDA graph of the scope `moe`, and a native library for a rank capacity factor.
"""

from collections.abc import Callable
from typing import Any

from megatron.core.transformer import TransformerConfig

from moekit.megatron import compat
from moekit.megatron.graphs import protocol


def run_relaxed(post_init: Callable[[TransformerConfig], None], config: TransformerConfig) -> None:
    hidden = {} if config.moe_token_dispatcher_type == "flex" else _hide(config)
    try:
        post_init(config)
    finally:
        vars(config).update(hidden)


def _hide(config: TransformerConfig) -> dict[str, Any]:
    """The checks then see no factor, and a graph of the whole transformer layer in place of the scope `moe`."""
    scopes = protocol.scopes_of(config)
    hides_scopes = config.num_moe_experts and "moe" in scopes and set(scopes) <= {"attn", "mamba", "mlp", "moe"}
    if hides_scopes:
        _check_scope_moe(config)
    hidden: dict[str, Any] = {}
    if protocol.rank_capacity_factor(config) is not None and not config.moe_paged_stash:
        hidden["moe_expert_rank_capacity_factor"] = config.moe_expert_rank_capacity_factor
        config.moe_expert_rank_capacity_factor = None
    if hides_scopes:
        hidden[compat.GRAPH_SCOPES_FIELD] = [compat.GraphScope[name] for name in scopes]
        config.cuda_graph_scope = None  # the field's older name
        setattr(config, compat.GRAPH_SCOPES_FIELD, [])
        if "attn" not in scopes and config.cuda_graph_impl != "none":  # only a graph of attention has to do without
            hidden["attention_dropout"] = config.attention_dropout
            config.attention_dropout = 0.0
    return hidden


def _check_scope_moe(config: TransformerConfig) -> None:
    """What Megatron refuses with that scope, and not with a graph of the whole transformer layer."""
    refused = {
        "overlap_moe_expert_parallel_comm": config.cuda_graph_impl == "transformer_engine",
        "fine_grained_activation_offloading": config.cuda_graph_impl != "none" and compat.graphs_limit_offloading(),
    }
    for field, is_refused in refused.items():
        if is_refused and getattr(config, field):
            raise ValueError(
                f"A CUDA graph of the scope moe does not work with {field}. Capture moe_router and moe_preprocess."
            )
