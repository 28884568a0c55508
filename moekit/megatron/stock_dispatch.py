"""Where the layer meets Megatron's dispatchers.

`DispatcherView` is the layer's `token_dispatcher`. It has the layout and the six steps of Megatron's, for code that
takes a batch through by hand. Those steps' tensors have a row for each route, which moekit's dispatcher never makes, so
one of stock's serves such code. `StockStages` is the whole layer on one of stock's.
"""

import inspect
import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.moe import token_dispatcher as stock
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn

from moekit.megatron import compat, latent
from moekit.megatron.graphs import protocol
from moekit.megatron.graphs.warm_up import counting_real_calls
from moekit.megatron.handoff import sequence_first
from moekit.megatron.hook_detection import (
    cached_check,
    defines,
    depends_on,
    hidden_method,
    is_original_package,
    patch_on,
    say_once,
)
from moekit.megatron.router import Router
from moekit.megatron.stock_experts import deferring_wgrad
from moekit.moe.profiling import in_stage_range
from moekit.router.router import without_padding
from moekit.token_dispatcher.base import Dispatcher

if TYPE_CHECKING:
    from moekit.megatron.submodules import MoESubmodules

STEPS = (
    "dispatch_preprocess",
    "token_dispatch",
    "dispatch_postprocess",
    "combine_preprocess",
    "token_combine",
    "combine_postprocess",
)
_METHODS = (*STEPS, "wrap_layer_input", "finalize_layer_output")  # all that stock's layer calls with its tensors
_STAGES = ("route", "preprocess", "dispatch", "routed_experts_compute", "combine", "postprocess")
_CHUNKED_STAGES = ("dispatch", "routed_experts_compute", "combine")  # with chunks, the second does all the work


def _stock_step(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._stock, name)(*args, **kwargs)


class DispatcherView:
    """`dispatcher` is the one that the layer's stages use."""

    shared_experts = None  # the layer runs them, also with `moe_shared_expert_overlap`

    dispatch_preprocess = _stock_step("dispatch_preprocess")
    token_dispatch = _stock_step("token_dispatch")
    dispatch_postprocess = _stock_step("dispatch_postprocess")
    combine_preprocess = _stock_step("combine_preprocess")
    token_combine = _stock_step("token_combine")
    combine_postprocess = _stock_step("combine_postprocess")

    def __init__(
        self, dispatcher: Dispatcher, config: TransformerConfig, groups: ProcessGroupCollection, local_experts: range
    ) -> None:
        self.dispatcher = dispatcher
        self.group = dispatcher.group
        self.traffic = dispatcher.traffic
        self.groups = groups
        # Stock's attributes.
        self.config = config
        self.num_local_experts = len(local_experts)
        self.local_expert_indices = list(local_experts)
        self.ep_group = groups.ep
        self.ep_size = groups.ep.size()
        self.tp_group = groups.expt_tp
        self.tp_size = groups.expt_tp.size()
        self.tp_rank = groups.expt_tp.rank()
        self.tp_ep_group = groups.tp_ep
        self.cudagraph_attrs: list[str] = []  # what a CUDA graph must carry from stage to stage
        self.valid_cudagraph_attrs = None

    def __getattr__(self, name: str) -> Any:
        """Stock's dispatchers keep a batch's splits and order, which Megatron-Bridge's multi-LoRA reads."""
        raise AttributeError(
            f"moekit's token_dispatcher has no attribute {name!r}. If Megatron's has, pass dispatcher='stock'."
        )

    @cached_property
    def _stock(self) -> Any:
        gathers = self.config.moe_token_dispatcher_type == "allgather"
        kind = stock.MoEAllGatherTokenDispatcher if gathers else stock.MoEAlltoAllTokenDispatcher
        say_once("Calls of token_dispatcher's own steps go to Megatron's dispatcher, with its traffic.")
        return kind(self.num_local_experts, self.local_expert_indices, config=self.config, pg_collection=self.groups)


@torch.compiler.assume_constant_result
def class_patch() -> str | None:
    """A patch that needs stock's layer and dispatcher, whose tensors it was written for."""
    owners = (stock.MoEAlltoAllTokenDispatcher, stock.MoEAllGatherTokenDispatcher, stock.MoETokenDispatcher)
    patches = (patch_on(owner, _METHODS) for owner in owners)
    return patch_on(MoELayer) or next(filter(None, patches), None)


@cached_check
def check_unpatched(layer: Any) -> None:
    if patch := _late_patch(layer):
        raise RuntimeError(
            f"{patch} is patched, and moekit's layer would skip the patch. "
            "Pass dispatcher='stock', or patch Megatron's class before the layer is built."
        )
    if problem := _unusable_override(type(layer), layer.routed.may_cut):
        raise RuntimeError(f"{problem}. Pass dispatcher='stock'.")


@torch.compiler.assume_constant_result
def _unusable_override(kind: type, has_chunks: bool) -> str | None:
    """Why a stage of a subclass cannot run with moekit's dispatcher."""
    for owner in kind.__mro__:
        for stage in () if is_original_package(owner.__module__) else _STAGES:
            if not defines(owner, (stage,)):
                continue
            if has_chunks and stage in _CHUNKED_STAGES:
                return f"With max_rows_per_pass or overlap_chunks, {owner.__name__}.{stage} would not see the rows"
            parameters = inspect.signature(getattr(owner, stage)).parameters.values()
            if not any(each.kind is each.VAR_KEYWORD for each in parameters):
                return f"{owner.__name__}.{stage} must pass on the **keywords of moekit's stages, and takes none"
    return None


def _late_patch(layer: Any) -> str | None:
    depends_on(layer, "token_dispatcher")
    view = layer.token_dispatcher
    if not isinstance(view, DispatcherView) or view.dispatcher is not layer.routed.dispatcher:
        return "layer.token_dispatcher"
    for name, owner, methods in (("layer", layer, _STAGES), ("token_dispatcher", view, _METHODS)):
        if method := hidden_method(owner, methods):
            return f"{name}.{method}"
    return patch_on(DispatcherView, _METHODS) or patch_on(type(view), _METHODS) or class_patch()


def _stocks(method: str) -> Any:
    """Looked up at each call, so that a patch to stock's class takes effect."""
    return lambda self, *args, **kwargs: getattr(moe_layer.MoELayer, method)(self, *args, **kwargs)


class StockStages(MoELayer):
    """Stock's layer, with its dispatcher, shared expert and stages, around moekit's router and experts.

    It goes in front of moekit's layer, which builds those two.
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
        options: "MoESubmodules",
        groups: ProcessGroupCollection,
        router: nn.Module,
        experts: nn.Module,
        name: str | None,
    ) -> None:
        protocol.check_stock_dispatcher(config, options.why_stock_dispatcher(config))
        shared = options.stock_parts().shared_experts
        places = moe_layer.MoESubmodules(router=_slot_of(router), experts=_slot_of(experts), shared_experts=shared)
        if isinstance(router, Router):
            router.register_forward_hook(_map_padding, with_kwargs=True)
        with latent.for_stocks_constructor(config, groups):
            moe_layer.MoELayer.__init__(self, config, places, pg_collection=groups, **({"name": name} if name else {}))
        if _flex_backend(config).startswith("deepep") and isinstance(router, Router):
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
        if self.installed and not self._announced:
            self._announce()
        return output


def _slot_of(built: nn.Module) -> type:
    """Something for a spec, from which Megatron "builds" a module that exists."""
    return type("Built", (), {"__new__": lambda *args, **kwargs: built})


def _flex_backend(config: TransformerConfig) -> str:
    return config.moe_flex_dispatcher_backend if config.moe_token_dispatcher_type == "flex" else ""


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
