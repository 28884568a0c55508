"""The MoE layer: route each token, send it through its experts, and add the shared expert's output.

One token's way, and the files that it passes:

    router/router.py                     route: scores the E experts, and gives the ids and weights of the best k
      kernels/route/gating.py, routing.py  are the linear layer, and the softmax with the top-k
      router/losses.py, statistics.py      attach any balance loss to those weights, and count the experts' loads
    moe/routed.py                        runs the next three steps, on one chunk of tokens or on several
      token_dispatcher/all_to_all.py       dispatch: sends the token once to each rank that has any of its experts
        token_dispatcher/base.py, build.py   are what every dispatcher does, and the choice of this one
        distributed/placement.py             says which rank has which expert
        kernels/permute/owners.py            finds each token's ranks, and renumbers its ids on arrival
        token_dispatcher/counts.py           tells every rank how many rows to expect: the one wait for the GPU
        kernels/permute/permutation.py       sorts the tokens by destination, and copies them into rows
        distributed/collectives.py           sends the ids and weights, and then the rows. Backward reverses that
      moe/experts.py                       compute: holds this rank's weights, and hands them to the fused op
        kernels/experts/op.py, operands.py   check them, sort the routes by expert, and keep what backward needs
        kernels/backends.py                  chooses triton/, grouped_mm.py or cpu.py, once for each kind of call
        kernels/experts/triton/passes.py     launches up.py (GEMM, activation, routing weight) and project.py (GEMM),
                                             and has kernels/permute/ add up each row's routes
      token_dispatcher/all_to_all.py       combine: brings a row back from each of those ranks, and adds them up

routing.py, owners.py and permutation.py each have their GPU kernels beside them, in a file that ends in _triton.py.
Along the way, distributed/traffic.py counts the bytes sent, moe/profiling.py names the steps for a profiler, and
kernels/eager.py skips torch's op registry when nothing is tracing. Before the first call's routing, moe/peers.py
checks that the ranks hold the same router and different experts.

On a single rank, dispatch and combine do nothing. Megatron's layer, in megatron/layer.py, takes the same steps.
docs/design.md follows a token with numbers, and lists the files that the options add.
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
from moekit.distributed.copying import SharesGroups
from moekit.distributed.placement import ExpertPlacement
from moekit.kernels import eager
from moekit.kernels.eager import safe_for_selective_checkpointing
from moekit.kernels.invariant import batch_invariant
from moekit.moe.chunks import as_one_fsdp_call
from moekit.moe.experts import GroupedMLP, SequentialMLP, can_replicate
from moekit.moe.latent import add_projections, projections_of
from moekit.moe.peers import Audit, spread_layers, watch_for_data_parallelism
from moekit.moe.profiling import stage_range
from moekit.moe.routed import LocalExperts, RoutedExperts
from moekit.moe.shared import SharedExpert, run_shared_expert
from moekit.router.router import Router, Routing, at_least_fp32, find_router
from moekit.token_dispatcher.base import Dispatcher
from moekit.torch_internals import FSDP_STATE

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
            self.routed = RoutedExperts(placement, ep_group, self.spec.dispatch, config, self.spec.dispatcher_backend)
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
        watch_for_data_parallelism()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = super().__deepcopy__(memo)
        if self in spread_layers:
            spread_layers[twin] = spread_layers[self]
        return twin

    def reset_parameters(self) -> None:
        """After `to_empty`, one seed gives the weights that it gives to a layer that is built on a real device."""
        latent = projections_of(self) if self.spec.latent_size else ()
        parts: Any = (self.router, *latent, self.experts, self.shared_experts)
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
        router: Any = find_router(self.router)
        if self._audit is not None or router.router_parts.balancer.has_collectives:
            self._check_peers(router, x)
        x = x.contiguous()  # so that the router and the experts keep one tensor between them for backward
        hashing = {} if input_ids is None else {"input_ids": input_ids}  # which a user's own `route` need not take
        with stage_range("route"):
            routing = self.router(x, padding_mask, as_ids=True, cu_seqlens=cu_seqlens, expert_ids=expert_ids, **hashing)
        padding = None if router.router_parts.serves_padding else padding_mask
        if self.shared_experts is None:
            return self._run_routed(x, routing, padding)

        expert: Callable[[Tensor], Tensor] = self.shared_experts
        if self.spec.dispatch.batch_invariant_mode:
            expert = batch_invariant(expert, self.spec.dispatcher_backend)
        run_shared = partial(run_shared_expert, expert, x, padding)
        if not self.config.moe_shared_expert_overlap and self.routed.options.overlap_chunks == 1:
            return run_shared() + self._run_routed(x, routing, padding)
        shared: list[Tensor] = []
        y = self._run_routed(x, routing, padding, overlap_fn=lambda: shared.append(run_shared()))
        return y + shared[0]

    def _run_routed(
        self, x: Tensor, routing: Routing, padding: Tensor | None, overlap_fn: Callable[[], None] | None = None
    ) -> Tensor:
        """`self.routed`, between a latent layer's two projections."""
        options = self.routed.options
        module = self.experts
        experts = LocalExperts(
            module,
            compute=module,
            can_replicate=bool(options.max_rank_load) and can_replicate(module),
            can_defer_wgrad=isinstance(module, GroupedMLP),
            overlaps_wgrad=getattr(self.config, "overlap_dispatch_backward_with_experts_wgrad", False),
            layer=self,
        )
        routed: Callable[..., Tensor] = self.routed
        if (self.routed.may_cut or experts.overlaps_wgrad) and hasattr(module, FSDP_STATE):
            routed = partial(as_one_fsdp_call, routed)
        if not self.spec.latent_size:
            return routed(x, at_least_fp32(routing), experts, overlap_fn)
        latent = projections_of(self)
        if options.batch_invariant_mode:
            latent = latent.batch_invariant(self.spec.dispatcher_backend)
        return latent.widen(routed(latent.narrow(x, padding), at_least_fp32(routing), experts, overlap_fn), padding)

    @property
    def token_dispatcher(self) -> Dispatcher:
        """Under Megatron's name for it."""
        return self.routed.dispatcher

    def _check_peers(self, router: Router, x: Tensor) -> None:
        audit = self._audit
        if audit is not None:
            eager.refuse_export("a layer with ep_group")
        with safe_for_selective_checkpointing():
            # A rank in evaluation mode would not join the collectives of the router's losses.
            compares_modes = audit is not None and router.router_parts.balancer.has_collectives
            self.routed.dispatcher.check_agreement(x.device, router.training if compares_modes else None)
            if audit is not None and not audit.is_over:
                audit({name: getattr(self, name, None) for name in _HELD_WHOLE}, self.experts)
