"""What moekit changes in Megatron for CUDA graphs: faults of older versions, and checks that are too strict for it."""

from collections.abc import Callable
from typing import Any

from megatron.core.transformer import TransformerConfig, cuda_graphs

from moekit.megatron import compat
from moekit.megatron.graphs.protocol import rank_capacity_factor, scopes_of
from moekit.megatron.patching import wrap_permanently


def repair_graphs(config: TransformerConfig) -> None:
    """The faults of `cuda_graph_impl="local"` before megatron-core 0.19."""
    if config.cuda_graph_impl != "local":
        return
    is_partial = {"moe_router", "moe_preprocess"} & set(scopes_of(config))
    recomputes_layer = config.recompute_granularity == "selective" and "moe" in config.recompute_modules
    if is_partial and recomputes_layer and compat.graphs_take_no_grad_for_eval():
        raise ValueError(
            "With a local CUDA graph of the router, this megatron-core puts a recomputed MoE layer in eval mode, "
            "which loses its balance losses. Take moe out of recompute_modules, or use 0.18 or newer."
        )
    if compat.GRAPHS_REUSE_INPUTS:
        # A graph's input buffer is given to later graphs though backward still needs it, so gradients are wrong.
        cuda_graphs.TensorReusePool.insert = lambda pool, tensor: None
    if compat.graphs_wrap_lone_output():
        wrap_permanently(getattr(cuda_graphs, compat.GRAPH_RUNNER), "replay_graph_capture", _with_lone_output_bare)


def _with_lone_output_bare(replay: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """A replay wraps it in a tuple, so the layer after a partly graphed one fails."""
    outputs = replay(runner, *args, **kwargs)
    is_part_of_layer = getattr(runner.base_module, "use_partial_cudagraphs", False)  # others expect the tuple
    return outputs[0] if is_part_of_layer and len(outputs) == 1 else outputs


def run_relaxed(post_init: Callable[[TransformerConfig], None], config: TransformerConfig) -> None:
    """Two of the config's checks guard limits of Megatron's dispatchers, which moekit's does not have.

    They want dropped tokens for a graph of the scope `moe`, and a native library for a rank capacity factor.
    """
    hidden = {} if config.moe_token_dispatcher_type == "flex" else _hide(config)
    try:
        post_init(config)
    finally:
        vars(config).update(hidden)


def _hide(config: TransformerConfig) -> dict[str, Any]:
    """The checks then see no factor, and a graph of the whole transformer layer in place of the scope `moe`."""
    scopes = scopes_of(config)
    hides_scopes = config.num_moe_experts and "moe" in scopes and set(scopes) <= {"attn", "mamba", "mlp", "moe"}
    if hides_scopes:
        _check_scope_moe(config)
    hidden: dict[str, Any] = {}
    if rank_capacity_factor(config) is not None and not config.moe_paged_stash:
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


def check_stock_dispatcher(config: TransformerConfig, reason: str | None) -> None:
    """Megatron's own checks, which `install` has relaxed."""
    if rank_capacity_factor(config) is not None and config.moe_flex_dispatcher_backend not in ("hybridep", "ncclep"):
        raise ValueError(
            "moe_expert_rank_capacity_factor needs moekit's dispatcher, HybridEP or NCCL EP. "
            f"This layer keeps Megatron's dispatcher, because {reason}."
        )
    if config.cuda_graph_impl != "none" and "moe" in scopes_of(config) and not config.moe_pad_expert_input_to_capacity:
        raise ValueError(
            "A CUDA graph of the scope moe needs moekit's dispatcher, or moe_pad_expert_input_to_capacity. "
            f"This layer keeps Megatron's dispatcher, because {reason}."
        )
