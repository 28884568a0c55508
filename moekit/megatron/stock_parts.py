"""A layer that keeps a part of Megatron's: its dispatcher, or its experts behind moekit's dispatcher."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_layer
from torch import Tensor, nn

from moekit.config import ROUTER_DTYPES
from moekit.kernels import eager
from moekit.kernels.permute.permutation import permute, sort_slots, unpermute
from moekit.megatron import compat
from moekit.megatron.announcement import announce
from moekit.megatron.experts import MegatronExperts
from moekit.megatron.graphs.protocol import counting_real_calls
from moekit.megatron.graphs.repairs import check_stock_dispatcher
from moekit.megatron.handoff import sequence_first
from moekit.megatron.router import Router
from moekit.megatron.submodules import MoESubmodules
from moekit.moe.chunks import Recompute
from moekit.moe.profiling import in_stage_range
from moekit.router.router import find_router, without_padding


def _stocks(method: str) -> Any:
    """Looked up at each call, so that a patch to stock's class takes effect."""
    return lambda self, *args, **kwargs: getattr(moe_layer.MoELayer, method)(self, *args, **kwargs)


class StockStages(moe_layer.MoELayer):
    """Stock's layer, with its dispatcher, shared expert and stages, around moekit's router and experts.

    It goes in front of moekit's layer, which chooses those two.
    """

    route = in_stage_range("route")(_stocks("route"))
    preprocess = in_stage_range("dispatch")(_stocks("preprocess"))
    dispatch = in_stage_range("dispatch")(_stocks("dispatch"))
    combine = in_stage_range("combine")(_stocks("combine"))
    postprocess = _stocks("postprocess")
    shared_experts_compute = in_stage_range("shared_expert")(_stocks("shared_experts_compute"))

    def _assemble(
        self,
        config: TransformerConfig,
        options: MoESubmodules,
        groups: ProcessGroupCollection,
        slots: moe_layer.MoESubmodules,
        arguments: dict[str, Any],
    ) -> None:
        check_stock_dispatcher(config, options.why_stock_dispatcher(config))
        slots.router = partial(_router_for_stock_dispatcher, slots.router)
        moe_layer.MoELayer.__init__(self, config, slots, **arguments)
        if _flex_backend(config).startswith("deepep") and isinstance(find_router(self.router), Router):
            # DeepEP gets the k largest weights and not the map, so all padding would go to the same k experts.
            # With any capacity factor, its manager sends no route whose weight is zero. It reads nothing else from it.
            getattr(self.token_dispatcher, compat.COMM_MANAGER).capacity_factor = math.inf

    def forward(
        self,
        hidden_states: Tensor,
        intermediate_tensors: Any = None,
        padding_mask: Tensor | None = None,
        *args: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        padding = sequence_first(padding_mask)
        if padding is not None and hidden_states.ndim == 3:  # after a graph's replay, the tokens may be sorted rows
            hidden_states = without_padding(hidden_states, padding)
        with counting_real_calls(self):
            results = _stocks("forward")(self, hidden_states, intermediate_tensors, padding_mask, *args, **options)
        is_for_graph = intermediate_tensors is not None or isinstance(results, list)
        return results if is_for_graph else (without_padding(results[0], padding), None)

    @in_stage_range("experts")
    def routed_experts_compute(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        # Stock's `dispatch` asks for the weights' gradients as those of its input come by, if it has any.
        overlaps = getattr(self.config, "overlap_dispatch_backward_with_experts_wgrad", False)
        defers = self.config.delay_wgrad_compute or (overlaps and hidden_states.requires_grad)
        with deferring_wgrad(self.experts, defers):  # in `forward` too, as stock's experts do
            output = moe_layer.MoELayer.routed_experts_compute(self, hidden_states, probs)
        if self.installed and not self.is_announced:
            announce(self)
        return output


def _flex_backend(config: TransformerConfig) -> str:
    return config.moe_flex_dispatcher_backend if config.moe_token_dispatcher_type == "flex" else ""


def _router_for_stock_dispatcher(build: Callable[..., nn.Module], **arguments: Any) -> nn.Module:
    """It is hooked as it is built, since a patch to stock's constructor may then wrap it."""
    router = build(**arguments)
    if isinstance(router, Router):
        router.register_forward_hook(_map_padding, with_kwargs=True)
    return router


def _map_padding(router: Router, args: tuple, kwargs: dict[str, Any], maps: tuple[Tensor, Tensor]) -> tuple | None:
    """Megatron's dropless dispatchers count on k routes for every token. Padding's have a weight of zero."""
    padding_mask = args[1] if len(args) > 1 else kwargs.get("padding_mask")
    if padding_mask is None or kwargs.get("as_ids") or router.config.moe_expert_capacity_factor is not None:
        return None
    probs, routing_map = maps
    if routing_map.shape != probs.shape:  # stock's own routing has given ids
        return None
    tokens, experts = (torch.arange(size, device=probs.device) for size in routing_map.shape)
    spread = (experts + tokens[:, None]) % len(experts) < router.config.moe_router_topk
    unrouted = padding_mask.reshape(-1, 1) & ~routing_map.any(1, keepdim=True)  # stock's own routing has served them
    filling = spread & unrouted
    if _flex_backend(router.config) == "ncclep":  # it too gets the k largest weights, and at first no padding mask
        probs = probs.masked_fill(filling, torch.finfo(probs.dtype).tiny)
    return probs, routing_map | filling


def run_stock_experts(
    experts: nn.Module, count: int, backend: str, x: Tensor, ids: Tensor, weights: Tensor, num_routes: int | None = None
) -> Tensor:
    """As `GroupedMLP.forward`, for a module of `count` experts that wants a row per route, sorted by expert.

    It needs their loads on the host, which is a sync.
    """
    if eager.is_capturing(x.device):
        raise RuntimeError(
            "A CUDA graph cannot capture experts that are Megatron's own, or that have a hook, a patch or a wrapper, "
            "behind moekit's dispatcher. Capture only moe_router and moe_preprocess."
        )
    permutation = sort_slots(ids, count, backend)
    loads = permutation.group_sizes().long().cpu()
    permutation = eager.replaced(permutation, row_to_slot=permutation.row_to_slot[: int(loads.sum())])
    maps = permutation.row_to_token(), permutation.slot_to_row
    probs = permute(weights.reshape(-1, 1), permutation.row_to_slot, permutation.slot_to_row.view(-1, 1), backend)
    dtype = ROUTER_DTYPES[experts.config.moe_router_dtype] or x.dtype  # type: ignore[index, union-attr]
    rows, _ = experts(permute(x, *maps, backend), loads, probs.flatten().to(dtype))
    return unpermute(rows.to(x.dtype), *maps, backend)


class RecomputeWithTracker(Recompute):
    """A chunk's recompute must also repeat the draws from the random streams that Megatron's linears fork."""

    def same_random_state(self) -> AbstractContextManager:
        return _TrackerStates(get_cuda_rng_tracker().get_states())


class _TrackerStates(AbstractContextManager):
    """It can be entered more than once, as it is with `retain_graph`."""

    def __init__(self, states: dict[str, Any]) -> None:
        self.states = states
        self.later: dict[str, Any] = {}

    def __enter__(self) -> None:
        self.later = get_cuda_rng_tracker().get_states()
        get_cuda_rng_tracker().set_states(dict(self.states))

    def __exit__(self, *_: object) -> None:
        get_cuda_rng_tracker().set_states(self.later)


def deferring_wgrad(experts: object, defers: bool) -> AbstractContextManager:
    """Stock's own experts read the config for themselves."""
    return experts.deferring_wgrad() if defers and isinstance(experts, MegatronExperts) else nullcontext()
