"""The MoE layer: route, dispatch, compute, combine.

One token's way, from here:

    router/router.py                 chooses its experts
    token_dispatcher/all_to_all.py   takes it to their ranks, and brings the results back
    moe/experts.py                   says what an expert computes, and kernels/ computes that fast
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.config import Config, MoESpec, check_values
from moekit.config.megatron_fields import ONLY_UNDER_MEGATRON
from moekit.distributed.collectives import tied
from moekit.distributed.copying import SharesGroups
from moekit.distributed.placement import ExpertPlacement
from moekit.kernels import eager
from moekit.kernels.fused import autocast_input
from moekit.kernels.selective import only_products_saved
from moekit.moe.experts import GroupedMLP, SequentialMLP, takes_loans
from moekit.moe.gathering import gathering_once
from moekit.moe.latent import Projections, add_projections, projections_of
from moekit.moe.offloading import with_offloading
from moekit.moe.overlap import reserve_turn, weight_gradients_at
from moekit.moe.peers import Audit, spread_layers, watch_for_ddp
from moekit.moe.profiling import stage_range
from moekit.moe.shared import SharedExpert, run_shared_expert
from moekit.router.router import Router, Routing, widened
from moekit.token_dispatcher.base import Dispatcher, LocalExperts
from moekit.token_dispatcher.build import build_dispatcher
from moekit.token_dispatcher.transformed import for_transforms

_HELD_WHOLE = ("router", "shared_experts", "fc1_latent_proj", "fc2_norm", "fc2_latent_proj")  # by every rank


class MoELayer(SharesGroups, nn.Module):
    """A Mixture-of-Experts feed-forward layer, with its experts spread over the ranks of `ep_group`.

    Every rank of the group holds the whole router, passes its own tokens, and must call the layer, and
    backward, as often as the others do. The router's losses are taken over the tokens of `sequence_group`, the
    ranks that split the same sequences, and `global_aux_loss` over those of `batch_group`, by default `ep_group`.
    `router` is `Router`, or a subclass that takes its arguments. `layer_number` counts from 1, and says whether this
    is one of the `moe_num_hash_layers`.
    """

    def __init__(
        self,
        config: Config,
        ep_group: ProcessGroup | None = None,
        *,
        sequence_group: ProcessGroup | None = None,
        batch_group: ProcessGroup | None = None,
        router: type[Router] = Router,
        layer_number: int | None = None,
    ) -> None:
        super().__init__()
        check_values(config, ONLY_UNDER_MEGATRON, "Outside moekit.megatron, moekit")
        placement = ExpertPlacement.over(config.num_moe_experts, ep_group)
        batch_group = batch_group or ep_group or sequence_group
        experts = GroupedMLP if config.moe_grouped_gemm else SequentialMLP
        self.config = config
        self.spec = MoESpec.resolve(config, placement.ep_size)
        with torch.device("meta") if config.init_model_with_meta_device else nullcontext():
            self.router = router(
                config, ep_size=placement.ep_size, sequence_group=sequence_group, batch_group=batch_group
            )
            if layer_number is not None:
                self.router.set_layer_number(layer_number)
            if self.spec.latent_size:
                add_projections(self, config, self.spec.latent_size)
            self.token_dispatcher = build_dispatcher(
                config, self.spec.dispatch, placement, ep_group, self.spec.dispatcher_backend
            )
            self.experts = experts(config, ep_rank=placement.ep_rank, ep_size=placement.ep_size)
            self.shared_experts = SharedExpert(config) if config.moe_shared_expert_intermediate_size else None
        self._audit: Audit | None = None
        if ep_group is not None and placement.ep_size > 1:
            self._spread_over(ep_group)

    def _spread_over(self, group: ProcessGroup) -> None:
        """Tell torch's tools that the ranks' experts are no copies of each other."""
        # These import DTensor, which is slow, and which a layer without a group does not need.
        from moekit.moe.state import add_state_hooks
        from moekit.moe.whole_gradient import judge_all_experts

        spread_layers[self] = group
        self.experts.peers = frozenset(dist.get_process_group_ranks(group))
        self._audit = Audit(group)
        add_state_hooks(self, group)
        judge_all_experts()
        watch_for_ddp()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = super().__deepcopy__(memo)
        if self in spread_layers:
            spread_layers[twin] = spread_layers[self]
        return twin

    def reset_parameters(self) -> None:
        """After `to_empty`, one seed gives the weights that it gives to a layer that is built on a real device."""
        parts: Any = (self.router, *(projections_of(self) or ()), self.experts, self.shared_experts)
        for part in parts:
            if part is not None:
                part.reset_parameters()

    def forward(
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        expert_ids: Tensor | None = None,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        """[..., H] -> [..., H]. Padding's output is zero. `Router.route` describes the other arguments."""
        if self._audit is not None:
            self._check_peers(self._audit, x)
        compute = with_offloading(self.experts, self.config)
        experts = LocalExperts(module=self.experts, compute=compute, can_lend=takes_loans(self.experts), layer=self)
        dispatcher, experts = gathering_once(self.token_dispatcher, experts)
        return run_moe(
            x,
            padding_mask,
            self.router,
            dispatcher,
            experts,
            self.shared_experts,
            projections_of(self),
            cu_seqlens=cu_seqlens,
            expert_ids=expert_ids,
            **({} if input_ids is None else {"input_ids": input_ids}),  # which a user's own `route` need not take
        )

    def _check_peers(self, audit: Audit, x: Tensor) -> None:
        eager.refuse_export("a layer with ep_group")
        router = _router_in(self.router)
        with only_products_saved():
            # A rank in evaluation mode would not join the collectives of the router's losses.
            training = router.training if router.router_parts.balancer.has_collectives else None
            self.token_dispatcher.check_agreement(x.device, training)
            if not audit.is_over:
                audit({name: getattr(self, name, None) for name in _HELD_WHOLE}, self.experts)


def run_moe(
    x: Tensor,  # [..., H]
    padding_mask: Tensor | None,  # [...]
    router: Router,
    dispatcher: Dispatcher,
    experts: LocalExperts,
    shared_expert: Callable[[Tensor], Tensor] | None,
    latent: Projections | None = None,
    **router_arguments: Any,
) -> Tensor:
    """The forward pass of this layer and of Megatron's."""
    x = x.contiguous()  # so that the router and the experts keep one tensor between them
    own = _router_in(router)
    if own.router_parts.balancer.has_collectives:
        with only_products_saved():
            dispatcher.check_agreement(x.device)
    with stage_range("route"):
        routing = widened(router(x, padding_mask, as_ids=True, **router_arguments))
    skipped = None if own.router_parts.serves_padding else padding_mask
    routed = partial(run_routed_experts, x, routing, dispatcher, experts)
    if latent is not None:
        narrow = latent.narrow(x, skipped)
        widen = partial(latent.widen, padding_mask=skipped)
        routed = partial(run_routed_experts, narrow, routing, dispatcher, experts, widen=widen)
    if shared_expert is None:
        return routed()

    shared = partial(run_shared_expert, shared_expert, x, skipped)
    return routed(meanwhile=shared) if own.config.moe_shared_expert_overlap else shared() + routed()


def run_routed_experts(
    x: Tensor,  # [..., H]
    routing: Routing,  # [T, k]
    dispatcher: Dispatcher,
    experts: LocalExperts,
    meanwhile: Callable[[], Tensor] | None = None,
    widen: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Dispatch, compute and combine, for moekit's layers and for transformers' own.

    `meanwhile` runs while the tokens travel, and its result is added, after any latent layer's `widen`.
    """
    if eager.is_transformed():
        dispatcher = for_transforms(dispatcher)
    elif dispatcher.group is not None and torch.is_grad_enabled():
        routing = Routing(routing.expert_ids, _tied_to_layer(routing.weights, x, experts))
    with only_products_saved():
        with stage_range("dispatch"):
            arrival, handle = dispatcher.dispatch(as_tokens(x), routing, experts)
            turn = reserve_turn(experts.module, x)
            extra = None if meanwhile is None else meanwhile()
            received = arrival()
        with stage_range("experts"), weight_gradients_at(turn, experts.module):
            experts = dispatcher.with_loans(experts, handle)
            rows = experts.compute(received.rows, received.expert_ids, received.weights, received.num_routes)
        with stage_range("combine"):
            y = dispatcher.combine(rows, handle)
    if x.ndim != 2:
        y = y.view(x.shape)
    if widen is not None:
        y = widen(y)
    return y if extra is None else y + extra


def _tied_to_layer(weights: Tensor, x: Tensor, experts: LocalExperts) -> Tensor:
    """`backward(inputs=...)` and `autograd.grad` skip what leads to none of their inputs, which may differ by rank.

    Every collective leads to the routing weights. So a rank that asks for any gradient of the layer runs them all.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_tied_to_layer)(weights, x, experts)
    return tied(weights, x, *experts.layer_parameters())


def _router_in(module: Any) -> Router:
    """An adapter, such as PEFT's, may have put a wrapper in the router's place."""
    if hasattr(module, "router_parts"):
        return module
    return next(each for each in module.modules() if isinstance(each, Router))


def as_tokens(x: Tensor) -> Tensor:
    """[..., H] -> [T, H], cast for autocast before the network, which then carries half."""
    return autocast_input(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))[0]
