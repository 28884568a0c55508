"""The layout and the six methods of Megatron's dispatchers, for outside code that takes a batch through by hand.

Their tensors have a row for each route, which moekit's dispatcher never makes. So one of stock's serves such code.
"""

from functools import cache, cached_property
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import token_dispatcher as stock
from megatron.core.transformer.moe.moe_layer import MoELayer

from moekit.megatron.touches import hidden_method, patch_on, say_once
from moekit.token_dispatcher.base import Dispatcher

STEPS = (
    "dispatch_preprocess",
    "token_dispatch",
    "dispatch_postprocess",
    "combine_preprocess",
    "token_combine",
    "combine_postprocess",
)
_STAGES = ("route", "preprocess", "dispatch", "routed_experts_compute", "combine", "postprocess")


def with_stock_steps(
    dispatcher: Dispatcher, config: TransformerConfig, groups: ProcessGroupCollection, local_experts: range
) -> Dispatcher:
    dispatcher.__class__ = _subclass(type(dispatcher))
    vars(dispatcher).update(
        _groups=groups,
        config=config,
        num_local_experts=len(local_experts),
        local_expert_indices=list(local_experts),
        ep_group=groups.ep,
        ep_size=groups.ep.size(),
        tp_group=groups.expt_tp,
        tp_size=groups.expt_tp.size(),
        tp_rank=groups.expt_tp.rank(),
        tp_ep_group=groups.tp_ep,
    )
    return dispatcher


@torch.compiler.assume_constant_result
def class_patch() -> str | None:
    """A patch that needs stock's layer and dispatcher, whose tensors it was written for."""
    patches = (
        patch_on(owner, STEPS) for owner in (stock.MoEAlltoAllTokenDispatcher, stock.MoEAllGatherTokenDispatcher)
    )
    return patch_on(MoELayer) or next(filter(None, patches), None)


def check_unpatched(layer: Any) -> None:
    if patch := _late_patch(layer):
        raise RuntimeError(
            f"{patch} is patched, and moekit's layer would skip the patch. "
            "Pass dispatcher='stock', or patch Megatron's class before the layer is built."
        )


def _late_patch(layer: Any) -> str | None:
    dispatcher = layer.token_dispatcher
    for name, owner, methods in (("layer", layer, _STAGES), ("token_dispatcher", dispatcher, STEPS)):
        if method := hidden_method(owner, methods):
            return f"{name}.{method}"
    return patch_on(type(dispatcher), STEPS) or class_patch()


class _StockSteps:
    config: TransformerConfig
    num_local_experts: int
    local_expert_indices: list[int]
    _groups: ProcessGroupCollection
    shared_experts = None  # the layer runs them, also with `moe_shared_expert_overlap`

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
        return kind(self.num_local_experts, self.local_expert_indices, config=self.config, pg_collection=self._groups)


def _step(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._stock, name)(*args, **kwargs)


@cache
def _subclass(kind: type) -> type:
    return type(kind.__name__, (kind, _StockSteps), {name: _step(name) for name in STEPS})
