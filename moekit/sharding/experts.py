"""Expert parallelism, for moekit's layers and for transformers' own MoE blocks.

All `tp` ranks route all of their tokens, and each then sends its share of them to the experts.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moekit.hf.experts import experts_forward
from moekit.kernels.activations import working_dtype
from moekit.moe.layer import MoELayer, as_tokens, is_training
from moekit.router.balancer import Balancer
from moekit.router.router import Routing
from moekit.sharding.layout import Layout
from moekit.sharding.plan import Plan
from moekit.token_dispatcher import build_dispatcher
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.base import Dispatcher
from moekit.token_dispatcher.local import LocalDispatcher
from moekit.token_dispatcher.shares import SharingDispatcher


def spread_experts(plan: Plan, layout: Layout) -> None:
    for block, experts, _ in plan.sparse:
        if isinstance(block, MoELayer):
            _spread_layer(block, layout)
        else:
            experts.forward = partial(_run_stock_experts, experts, _dispatcher_for(experts, layout))


def _dispatcher_for(experts: nn.Module, layout: Layout) -> Dispatcher:
    if layout.experts.size() == layout.tp.size() == 1:
        return LocalDispatcher()
    remote = AllToAllDispatcher(len(next(experts.parameters())), layout.experts.get_group())
    return SharingDispatcher(remote, layout.tp)


def _run_stock_experts(experts: nn.Module, dispatcher: Dispatcher, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    routing = Routing(ids, weights.to(working_dtype(weights.dtype)))  # the ids travel in this dtype too
    work = dispatcher.dispatch(as_tokens(x), routing, is_training(experts))
    rows = experts_forward(experts, work.rows, work.expert_ids, work.weights, num_routes=work.num_routes)
    y = dispatcher.combine(rows, work.handle)
    return y.to(x.dtype, copy=y._is_view())  # a view that the model changed in place would lose FSDP's backward hook


def _spread_layer(layer: MoELayer, layout: Layout) -> None:
    config, mesh, shares = layer.config, layout.experts, layout.tp.size() > 1
    in_passes = bool(layer._most_rows) or (shares and mesh.size() == 1)  # which gives a lone rank a remote dispatcher
    dispatcher: Any = build_dispatcher(
        config, mesh.get_group(), getattr(config, "backend", "auto"), in_passes=in_passes
    )
    layer.token_dispatcher = SharingDispatcher(dispatcher, layout.tp) if shares else dispatcher
    layer.experts.num_local_experts = config.num_moe_experts // mesh.size()
    layer.experts.first_expert = mesh.get_local_rank() * layer.experts.num_local_experts
    layer.router.ep_size = mesh.size()
    data = layout.data.get_group()
    layer.router._balancer, layer.router._replicas = _AcrossData(config, data, data), data


class _AcrossData(Balancer):
    """Takes the losses over a whole micro-batch, of which each rank has some sequences. So no layout changes them."""

    def positions(self, shape: torch.Size, device: torch.device) -> tuple[Tensor, int]:
        assert self.sequence_group is not None
        positions, length = super().positions(shape, device)
        return positions + self.sequence_group.rank() * shape.numel(), length

    def num_sequences(self, shape: torch.Size) -> int:
        return super().num_sequences(shape) * self.splits
