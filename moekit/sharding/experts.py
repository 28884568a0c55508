"""Expert parallelism, for moekit's layers and for transformers' own MoE blocks.

All `tp` ranks route all of their tokens, and each then sends its share of them to the experts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.config import DispatchOptions
from moekit.distributed.nodes import check_nodes
from moekit.distributed.placement import ExpertPlacement
from moekit.hf.experts import (
    SHARED_EXPERTS,
    as_routing,
    experts_forward,
    invariance_of,
    local_experts,
    make_batch_invariant,
    run_batch_invariant,
)
from moekit.hf.routers import counter_of
from moekit.moe.layer import MoELayer
from moekit.moe.routed import RoutedExperts
from moekit.moe.shares import RoutedInShares
from moekit.router.losses import Balancer
from moekit.sharding.layout import Layout, Sizes
from moekit.sharding.plan import Plan, is_parameter_wrapper, unwrapped
from moekit.token_dispatcher.tree import check_layout
from moekit.torch_internals import is_view


def spread_experts(plan: Plan, layout: Layout, dispatch_options: dict[str, Any]) -> None:
    group = layout.experts.get_group()
    for block, experts, _ in plan.sparse:
        options = _options_for(block, dispatch_options)
        placement = ExpertPlacement.over(len(next(experts.parameters())), group)
        needs_padding = options.static_dispatch and placement.num_ranks > 1
        kind: Any = partial(RoutedInShares, layout.tp) if layout.tp.size() > 1 or needs_padding else RoutedExperts
        if isinstance(block, MoELayer):
            block.routed = kind(placement, group, options, block.config, block.spec.dispatcher_backend)
            _spread_layer(block, placement, options, layout.data.get_group())
        else:
            _spread_stock_experts(block, experts, kind(placement, group, options), placement.ep_size)
    for parent in (module for layer in plan.layers for module in layer.modules()):
        for name, child in parent.named_children():
            if name in SHARED_EXPERTS and any(map(invariance_of, parent.children())):
                run_batch_invariant(child, "auto")


def check_dispatch(plan: Plan, sizes: Sizes, dispatch_options: dict[str, Any]) -> None:
    if (switched_on := DispatchOptions(**dispatch_options).switched_on()) and not plan.sparse:
        raise ValueError(f"{next(iter(switched_on))} is for MoE layers, and this model has none.")
    for block, _, _ in plan.sparse:
        options = _options_for(block, dispatch_options)
        check_nodes(plan.ep_size, options.ranks_per_node)
        if options.moe_ep_invariant_combine:
            check_layout(plan.ep_size, 1, options, block.config if isinstance(block, MoELayer) else None)
        if options.batch_invariant_mode and sizes.tp > 2 and plan.splits.keys() & set(block.modules()):
            raise ValueError(
                f"batch_invariant_mode cannot go with tp={sizes.tp} where the policy splits a shared expert: "
                "a collective adds more than two ranks' parts in an order that depends on the token's place."
            )
        if isinstance(block, MoELayer) and is_parameter_wrapper(block.experts):  # it sees only the wrapper
            for name in ("max_rows_per_pass", "max_rank_load"):
                if getattr(options, name):
                    raise ValueError(f"{name} cannot go with PEFT's target_parameters on a converted model's experts.")


def _options_for(block: nn.Module, dispatch_options: dict[str, Any]) -> DispatchOptions:
    """`shard`'s options outrank those of a converted layer, and the invariance that a model was loaded with."""
    own = block.spec.dispatch if isinstance(block, MoELayer) else DispatchOptions(**invariance_of(block))
    return replace(own, **dispatch_options)


def _spread_layer(layer: MoELayer, placement: ExpertPlacement, options: DispatchOptions, data: ProcessGroup) -> None:
    experts = unwrapped(layer.experts)
    experts.placement = placement
    layer.spec = experts.spec = replace(layer.spec, dispatch=options)
    router = unwrapped(layer.router)
    router.ep_size = placement.ep_size
    if options.batch_invariant_mode:
        router.make_batch_invariant()
    router.compose(balancer=_AcrossData(layer.config, data, data), bias_group=data)


def _spread_stock_experts(block: nn.Module, experts: nn.Module, routed: RoutedExperts, ep_size: int) -> None:
    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        compute = partial(experts_forward, experts, dispatch=routed.options)
        y = routed(x, as_routing(ids, weights), local_experts(experts, compute, routed.takes_unrounded))
        return y.to(x.dtype, copy=is_view(y))  # a view that the model changed in place would lose FSDP's backward hook

    vars(experts)["routed"] = routed
    experts.forward = forward
    counter = counter_of(experts)
    counter.dispatcher = routed.dispatcher
    counter.ep_size = ep_size
    if routed.options.batch_invariant_mode:
        make_batch_invariant(block, experts, routed.options, "auto")


@contextmanager
def with_batch_sizes(model: nn.Module, own: int, largest: int) -> Iterator[None]:
    """In evaluation the ranks may have different numbers of rows, and `static_dispatch` pads them to the largest."""
    found = (getattr(module, "routed", None) for module in model.modules())
    in_shares = [each for each in found if isinstance(each, RoutedInShares)]
    for each in in_shares:
        each.batch_sizes = own, largest
    try:
        yield
    finally:
        for each in in_shares:
            each.batch_sizes = 1, 1


class _AcrossData(Balancer):
    """Takes the losses over a whole micro-batch, of which each rank has some sequences. So no layout changes them."""

    def positions(self, shape: torch.Size, device: torch.device) -> tuple[Tensor, int]:
        assert self.sequence_group is not None
        positions, length = super().positions(shape, device)
        return positions + self.sequence_group.rank() * shape.numel(), length

    def num_sequences(self, shape: torch.Size) -> int:
        return super().num_sequences(shape) * self.splits
