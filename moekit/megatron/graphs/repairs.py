"""Faults of `cuda_graph_impl="local"` before megatron-core 0.19."""

from collections.abc import Callable
from typing import Any

from megatron.core.transformer import TransformerConfig, cuda_graphs

from moekit.megatron import compat
from moekit.megatron.graphs.protocol import scopes_of
from moekit.megatron.patching import wrap_permanently


def repair_graphs(config: TransformerConfig) -> None:
    if config.cuda_graph_impl != "local":
        return
    if compat.graphs_take_no_grad_for_eval():
        _refuse_recompute(config)
    if compat.GRAPHS_REUSE_INPUTS:
        _keep_input_buffers()
    if compat.graphs_wrap_lone_output():
        wrap_permanently(getattr(cuda_graphs, compat.GRAPH_RUNNER), "replay_graph_capture", _with_lone_output_bare)


def _refuse_recompute(config: TransformerConfig) -> None:
    is_partial = {"moe_router", "moe_preprocess"} & set(scopes_of(config))
    if is_partial and config.recompute_granularity == "selective" and "moe" in config.recompute_modules:
        raise ValueError(
            "With a local CUDA graph of the router, this megatron-core puts a recomputed MoE layer in eval mode, "
            "which loses its balance losses. Take moe out of recompute_modules, or use 0.18 or newer."
        )


def _keep_input_buffers() -> None:
    """A graph's input buffer is given to later graphs though backward still needs it, so gradients are wrong."""
    cuda_graphs.TensorReusePool.insert = lambda pool, tensor: None


def _with_lone_output_bare(replay: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """A replay wraps it in a tuple, so the layer after a partly graphed one fails."""
    outputs = replay(runner, *args, **kwargs)
    is_part_of_layer = getattr(runner.base_module, "use_partial_cudagraphs", False)  # others expect the tuple
    return outputs[0] if is_part_of_layer and len(outputs) == 1 else outputs
