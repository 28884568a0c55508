"""Megatron's CUDA graphs: which part of the layer a config captures, and what its protocol asks of a layer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig, cuda_graphs
from torch import Tensor

from moekit.kernels import eager
from moekit.megatron import compat
from moekit.router.expert_bias import BIAS_COUNTS
from moekit.router.recompute import backward_may_follow
from moekit.router.router import Router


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


def check_partial_capture(config: TransformerConfig) -> None:
    overlaps = config.moe_shared_expert_intermediate_size and config.moe_shared_expert_overlap
    captures_preprocess = signals_partial_capture(config) and "moe_preprocess" in scopes_of(config)
    if overlaps and config.moe_latent_size and captures_preprocess:
        raise ValueError(
            "With moe_shared_expert_overlap the shared expert runs after the graph, and with moe_latent_size a graph "
            "of moe_preprocess returns only narrowed tokens. Unset moe_shared_expert_overlap."
        )


# Before it captures a graph, Megatron runs the layer on made-up inputs. Those calls must count nowhere.


def is_warming_up() -> bool:
    return _is_making_graphs() and not eager.is_capturing(torch.device(torch.cuda.current_device()))


def _is_making_graphs() -> bool:
    return cuda_graphs.is_graph_capturing() or (cuda_graphs.is_graph_warmup() and compat.graph_warmup_ends())


def counting_real_calls(layer: Any) -> AbstractContextManager:
    """A warm-up runs the kernels that count, which the capture will need. Then their totals are put back.

    The capture itself runs nothing. Megatron puts its own log back.
    """
    if layer.config.cuda_graph_impl == "none" or not _is_making_graphs():
        return nullcontext()
    routers = [each for each in layer.router.modules() if isinstance(each, Router)]
    if is_warming_up():
        return _restoring([total for router in routers for total in _statistics(router) + _loads(router)])
    if layer.training and not backward_may_follow():  # a checkpoint's first pass: the graph of its recompute counts
        return _restoring([total for router in routers for total in _statistics(router)])
    return nullcontext()


@contextmanager
def _restoring(totals: list[Tensor]) -> Iterator[None]:
    before = [each.clone() for each in totals]
    try:
        yield
    finally:
        for total, value in zip(totals, before, strict=True):
            total.data.copy_(value)


def _statistics(router: Router) -> list[Tensor]:
    router.follow_weight()
    statistics = router.router_parts.statistics
    return [statistics.counts, statistics.eval_counts, statistics.losses]


def _loads(router: Router) -> list[Tensor]:
    """What the losses and the biases follow."""
    for_biases = (getattr(router, name, None) for name in BIAS_COUNTS)
    totals = [router.router_parts.balancer.step_counts, *router.buffers(), *for_biases]
    return [each for each in totals if each is not None]
