"""The layer's forward pass where CUDA graphs hold its start and its end, and the dispatch between them is eager."""

from typing import Any

from torch import Tensor

from moekit.megatron.compat import IS_NEW
from moekit.megatron.graphs.protocol import PartialCaptureSignal
from moekit.megatron.stages import sequence_first
from moekit.moe.shared import run_shared_expert


def forward(layer: Any, x: Tensor, handed_on: tuple | None, padding_mask: Tensor | None, **options: Any) -> Any:
    if handed_on is None:
        return _around_graph(layer, x, padding_mask, **options)
    return _named_part(layer, x, handed_on, padding_mask, **options)


def _named_part(layer: Any, x: Tensor, handed_on: tuple, padding_mask: Tensor | None, **options: Any) -> Any:
    """For `cuda_graph_impl="local"`, which calls the layer once for each part that `fwd_execution_map` names."""
    part = layer.fwd_execution_map
    if "route" in part:
        shared = _shared_expert(layer, x, padding_mask)
        return *_start(layer, x, padding_mask, **options), shared
    if "expert_compute" in part:
        tokens, probs = handed_on
        # The experts may keep their input for backward, and 0.16.1 lets later graphs use its memory.
        return _middle(layer, tokens if IS_NEW else tokens.clone(), probs), None
    routed, shared = handed_on
    return routed if shared is None else routed + shared


def _around_graph(layer: Any, x: Tensor, padding_mask: Tensor | None, **options: Any) -> Any:
    """For `cuda_graph_impl="transformer_engine"`. A stage ends the capture, and on replay it returns the graph's work.

    Megatron expects the shared expert's output from the graph, unless that expert is overlapped.
    """
    is_overlapped = layer.config.moe_shared_expert_overlap
    shared = None if is_overlapped else _shared_expert(layer, x, padding_mask)
    try:
        tokens, probs = _start(layer, x, padding_mask, **options)
    except PartialCaptureSignal as signal:
        return signal.get_early_return_outputs(x, shared)
    if is_overlapped:
        shared = _shared_expert(layer, x, padding_mask)
    routed = _middle(layer, tokens, probs)
    return routed if shared is None else routed + shared, None


def _shared_expert(layer: Any, x: Tensor, padding_mask: Tensor | None) -> Tensor | None:
    if not layer.use_shared_expert:
        return None
    return run_shared_expert(layer.shared_experts_compute, x, sequence_first(padding_mask))


def _start(layer: Any, x: Tensor, padding_mask: Tensor | None, **options: Any) -> tuple[Tensor, Tensor]:
    return layer.preprocess(x, *layer.route(x, padding_mask, **options), padding_mask)


def _middle(layer: Any, tokens: Tensor, probs: Tensor) -> Tensor:
    """It includes a latent layer's second projection, since the last graph is not told which tokens are padding."""
    rows, _ = layer.routed_experts_compute(*layer.dispatch(tokens, probs))
    return layer.postprocess(layer.combine(rows), None)
