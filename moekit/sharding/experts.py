"""Expert parallelism, for moekit's layers and for transformers' own MoE blocks.

All `tp` ranks route all of their tokens, and each then sends its share of them to the experts.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moekit.config import DispatchOptions
from moekit.distributed.agreement import from_group
from moekit.distributed.nodes import check_nodes
from moekit.distributed.placement import ExpertPlacement
from moekit.hf.counting import count_calls, counter_of
from moekit.hf.experts import can_lend, experts_forward
from moekit.hf.routes import as_routing
from moekit.moe.layer import MoELayer, run_routed_experts
from moekit.router.losses import Balancer
from moekit.sharding.layout import Layout, Sizes
from moekit.sharding.plan import Plan
from moekit.token_dispatcher.base import Dispatcher, LocalExperts
from moekit.token_dispatcher.build import build_dispatcher
from moekit.token_dispatcher.shares import SharingDispatcher
from moekit.token_dispatcher.static import StaticDispatcher


def spread_experts(plan: Plan, layout: Layout, dispatch_options: dict[str, Any]) -> None:
    for block, experts, _ in plan.sparse:
        options = options_for(block, dispatch_options)
        if isinstance(block, MoELayer):
            _spread_layer(block, layout, options)
        else:
            _spread_stock_experts(experts, layout, options)


def check_dispatch(plan: Plan, sizes: Sizes, dispatch_options: dict[str, Any]) -> None:
    if (switched_on := DispatchOptions(**dispatch_options).switched_on()) and not plan.sparse:
        raise ValueError(f"{next(iter(switched_on))} is for MoE layers, and this model has none.")
    ep_size = sizes.ep * sizes.tp if plan.spread_over_tp else sizes.ep
    for block, _, _ in plan.sparse:
        check_nodes(ep_size, options_for(block, dispatch_options).ranks_per_node)


def options_for(block: nn.Module, dispatch_options: dict[str, Any]) -> DispatchOptions:
    """`shard`'s options outrank those of a converted layer."""
    return replace(block.spec.dispatch if isinstance(block, MoELayer) else DispatchOptions(), **dispatch_options)


def _spread_layer(layer: MoELayer, layout: Layout, options: DispatchOptions) -> None:
    group = layout.experts.get_group()
    placement = ExpertPlacement.over(layer.spec.num_experts, group)
    dispatcher = build_dispatcher(layer.config, options, placement, group, layer.spec.dispatcher_backend)
    layer.token_dispatcher = _with_shares(dispatcher, layout)
    layer.experts.placement = placement
    layer.router.ep_size = placement.ep_size
    data = layout.data.get_group()
    layer.router.compose(balancer=_AcrossData(layer.config, data, data), bias_group=data)


def _spread_stock_experts(experts: nn.Module, layout: Layout, options: DispatchOptions) -> None:
    group = layout.experts.get_group()
    placement = ExpertPlacement.over(len(next(experts.parameters())), group)
    dispatcher = _with_shares(build_dispatcher(None, options, placement, group), layout)
    experts.forward = partial(_run_stock_experts, experts, dispatcher)
    count_calls(experts)
    counter = counter_of(experts)
    counter.dispatcher = dispatcher
    counter.ep_size = placement.ep_size


def _with_shares(dispatcher: Dispatcher, layout: Layout) -> Dispatcher:
    is_static = isinstance(dispatcher.innermost, StaticDispatcher)
    return _Shares(dispatcher, layout.tp) if layout.tp.size() > 1 or is_static else dispatcher


class _Shares(SharingDispatcher):
    def longest_share(self, tokens: Tensor, experts: LocalExperts) -> int:
        """Only in evaluation may ranks have different numbers of rows."""
        longest = super().longest_share(tokens, experts)
        return longest if experts.module.training else max(from_group(longest, self.group))


def _run_stock_experts(experts: nn.Module, dispatcher: Dispatcher, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    def compute(rows: Tensor, local_ids: Tensor, row_weights: Tensor, num_routes: int | None, **loans: Any) -> Tensor:
        return experts_forward(experts, rows, local_ids, row_weights, num_routes=num_routes, **loans)

    y = run_routed_experts(
        x, as_routing(ids, weights), dispatcher, LocalExperts(experts, compute, can_lend=can_lend(experts))
    )
    return y.to(x.dtype, copy=y._is_view())  # a view that the model changed in place would lose FSDP's backward hook


class _AcrossData(Balancer):
    """Takes the losses over a whole micro-batch, of which each rank has some sequences. So no layout changes them."""

    def positions(self, shape: torch.Size, device: torch.device) -> tuple[Tensor, int]:
        assert self.sequence_group is not None
        positions, length = super().positions(shape, device)
        return positions + self.sequence_group.rank() * shape.numel(), length

    def num_sequences(self, shape: torch.Size) -> int:
        return super().num_sequences(shape) * self.splits
