"""Megatron's CUDA graphs: which part of the layer a config captures, and what its protocol asks of a layer."""

from typing import Any

from megatron.core.transformer import TransformerConfig

from moekit.megatron import compat
from moekit.megatron.graphs.warm_up import is_warming_up

PartialCaptureSignal = compat.PartialCaptureSignal
# Around a stage: it ends Transformer Engine's capture there, and on replay returns the graph's outputs in its place.
graphed_stage = compat.graphed_stage


def prepare_layer(layer: Any) -> None:
    """What stock's constructor gives a layer for graphs."""
    _check_partial_capture(layer.config)
    layer.fwd_execution_map = ["route", "expert_compute", "postprocess"]
    if layer.config.cuda_graph_impl != "none":
        layer.token_dispatcher.traffic.is_warming_up = is_warming_up
    compat.add_graph_stores(layer)


def scopes_of(config: TransformerConfig) -> list[str]:
    """Megatron takes them as enums or as names, in a list or not."""
    scopes = getattr(config, "cuda_graph_scope", None) or getattr(config, compat.GRAPH_SCOPES_FIELD) or []
    if not isinstance(scopes, list):
        scopes = scopes.split(",") if isinstance(scopes, str) else [scopes]
    return [getattr(each, "name", each) for each in scopes]


def captures_whole_layer(config: TransformerConfig) -> bool:
    """With no scope named, a graph has the whole transformer layer, unless graphs are only for inference."""
    if config.cuda_graph_impl == "none":
        return False
    if scopes := scopes_of(config):
        return "moe" in scopes or "full_iteration" in scopes
    return getattr(getattr(config, "inference_cuda_graph_scope", None), "name", None) != "block"


def signals_partial_capture(config: TransformerConfig) -> bool:
    return config.cuda_graph_impl == "transformer_engine" and "moe_router" in scopes_of(config)


def frees_input_of_graphed_preprocess(config: TransformerConfig) -> bool:
    """Megatron frees a recomputed norm's output, so a graph must not return that tensor. Stock's returns a copy."""
    recomputes_norm = config.recompute_granularity == "selective" and "layernorm" in config.recompute_modules
    return recomputes_norm and config.cuda_graph_impl != "none" and "moe_preprocess" in scopes_of(config)


def rank_capacity_factor(config: TransformerConfig) -> float | None:
    return getattr(config, "moe_expert_rank_capacity_factor", None)


def _check_partial_capture(config: TransformerConfig) -> None:
    overlaps = config.moe_shared_expert_intermediate_size and config.moe_shared_expert_overlap
    if (
        overlaps
        and config.moe_latent_size
        and signals_partial_capture(config)
        and "moe_preprocess" in scopes_of(config)
    ):
        raise ValueError(
            "With moe_shared_expert_overlap the shared expert runs after the graph, and with moe_latent_size a graph "
            "of moe_preprocess returns only narrowed tokens. Unset moe_shared_expert_overlap."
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
