"""What stock's router shows to Megatron's `--tensor-metrics`, from moekit's. It is new in megatron-core 0.20."""

from typing import Any

import torch
from megatron.core.tensor_observation import is_observing_tensor, observe_tensor
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router_diagnostics import build_router_diagnostics
from torch import Tensor

from moekit.router.options import Batch
from moekit.router.router import Routing


def show(router: Any, gate_logits: Tensor, routing: Routing, batch: Batch) -> None:
    if is_observing_tensor("router_logits") or is_observing_tensor("router_scores"):
        _show_logits(router, gate_logits.detach(), batch)
    if batch.training and is_observing_tensor("router_diagnostics"):
        _show_diagnostics(router, routing, batch)


def _show_logits(router: Any, logits: Tensor, batch: Batch) -> None:
    """As [s, b, E], or with padding as [real tokens, E]."""
    logits = logits.unflatten(0, batch.shape) if batch.padding is None else logits[~batch.padding]
    dims = {
        "tp_shard_dim": 0 if router.config.sequence_parallel else None,
        "sequence_dim": 0,
        "batch_dim": 1 if batch.padding is None else 0,
    }
    observe_tensor(router, "router_logits", "router_logits", logits, **dims)
    if is_observing_tensor("router_scores"):
        scores = moe_utils.compute_normalized_router_scores(logits, router.config.moe_router_score_function)
        observe_tensor(router, "router_scores", "router_scores", scores, **dims)


@torch.no_grad()
def _show_diagnostics(router: Any, routing: Routing, batch: Batch) -> None:
    config = router.config
    if config.context_parallel_size > 1 or (config.sequence_parallel and config.tensor_model_parallel_size > 1):
        raise NotImplementedError(
            "Router diagnostics need whole sequences, as on stock, but tensor or context parallelism splits them."
        )
    free_map, scores = moe_utils.compute_routing_scores_for_aux_loss(
        batch.logits, batch.rule.k, config.moe_router_score_function, padding_mask=batch.padding
    )
    _, routing_map = router.as_maps(routing, scores.dtype)
    length = batch.shape[0]
    bias = router.expert_bias if router.qb_beta is None else -router.qb_beta
    diagnostics = build_router_diagnostics(
        scores, free_map, routing_map, bias, length, batch.shape[1:].numel(), batch.padding
    )
    observe_tensor(router, "router_diagnostics", "router_diagnostics", diagnostics, batch_dim=0)
