"""The layer's `token_dispatcher` as Megatron expects it, and the patches that need Megatron's own.

`DispatcherView` has the layout and the six steps of Megatron's, for code that takes a batch through by hand. Those
steps' tensors have a row for each route, which moekit's dispatcher never makes, so one of stock's serves such code.
"""

import inspect
from functools import cached_property
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import token_dispatcher as stock
from megatron.core.transformer.moe.moe_layer import MoELayer

from moekit.megatron.hook_detection import (
    cached_check,
    defines,
    depends_on,
    hidden_method,
    is_original_package,
    patch_on,
    say_once,
)
from moekit.token_dispatcher.base import Dispatcher

# All that stock's layer calls with its tensors.
_METHODS = (
    "dispatch_preprocess",
    "token_dispatch",
    "dispatch_postprocess",
    "combine_preprocess",
    "token_combine",
    "combine_postprocess",
    "wrap_layer_input",
    "finalize_layer_output",
)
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
