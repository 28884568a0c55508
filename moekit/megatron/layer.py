"""moekit's layer in the `mlp` slot of a Megatron transformer layer.

Its forward pass is stock's six stages, which Megatron's overlap schedule and CUDA graphs also call one by one:

    route  ->  preprocess  ->  dispatch  ->  routed_experts_compute  ->  combine  ->  postprocess

The middle four are those of `RoutedExperts`, in moe/routed.py. The first two have fixed shapes and no host sync.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_layer as stock
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.router_replay import RouterReplay
from torch import Tensor

from moekit.config import check_config
from moekit.distributed.copying import SharesGroups
from moekit.kernels.eager import replaced, safe_for_selective_checkpointing
from moekit.kernels.invariant import batch_invariant
from moekit.megatron import compat, handoff, latent
from moekit.megatron.announcement import announce
from moekit.megatron.checkpoints import ADAPTERS, guard_checkpoints, unexpected_adapters
from moekit.megatron.chunks import always_accumulate, check_experts_for_chunks, compute_in_one_call
from moekit.megatron.dispatcher import DispatcherView, check_unpatched
from moekit.megatron.experts import MegatronExperts
from moekit.megatron.fixes import keep_gradients_under_recompute
from moekit.megatron.gradient_order import reserve_gradient_order, with_ordered_gradients
from moekit.megatron.graphs import protocol
from moekit.megatron.graphs.budget import RankCapacity
from moekit.megatron.graphs.repairs import repair_graphs
from moekit.megatron.handoff import MicrobatchState, sequence_first
from moekit.megatron.patching import override_attrs
from moekit.megatron.router import call_router
from moekit.megatron.stock_parts import RecomputeWithTracker, StockStages, deferring_wgrad, run_stock_experts
from moekit.megatron.submodules import (
    MoESubmodules,
    allowing_for_patched_constructor,
    as_ours,
    check_groups,
    keeping_custom_parts,
    placement_of,
    shared_expert_slot,
    slots_for_stock,
)
from moekit.moe.peers import check_not_replicated
from moekit.moe.profiling import follow_nvtx_switch, stage_range
from moekit.moe.routed import LocalExperts, RoutedExperts, as_tokens
from moekit.moe.shared import run_shared_expert
from moekit.router.router import Routing, at_least_fp32, find_router, without_padding
from moekit.token_dispatcher.base import Received
from moekit.torch_internals import active_ddp

follow_nvtx_switch(compat.nvtx_is_on)

_ALL_PARTS = ("route", "expert_compute", "postprocess")  # which Megatron's local CUDA graphs run apart
_NO_DISPATCHERS = dict.fromkeys(("MoEAllGatherTokenDispatcher", "MoEAlltoAllTokenDispatcher"), lambda *_, **__: None)


class MoELayer(SharesGroups, stock.MoELayer):
    """Megatron's `MoELayer` by its parameters, arguments and results, computed by moekit.

    It is a subclass because `TransformerLayer` recognises MoE layers by their class.
    """

    config: TransformerConfig
    router: Any  # outside code may replace it
    installed: MoESubmodules | None = None  # the options of `install`, if the layer was built in stock's place
    is_announced = False
    _has_run = False

    def __init__(
        self,
        config: TransformerConfig,
        submodules: MoESubmodules | stock.MoESubmodules | None = None,
        layer_number: int | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        is_mtp_layer: bool = False,
        hash_moe_layer_threshold: int | None = None,
        name: str | None = None,
    ) -> None:
        options = keeping_custom_parts(self.installed, submodules) if self.installed else as_ours(submodules, config)
        options = allowing_for_patched_constructor(options)
        groups = pg_collection or get_default_pg_collection()
        if options.why_stock_dispatcher(config):  # a spec names the class before there is a config
            self.__class__ = on_stock_dispatcher(type(self))  # type: ignore[arg-type]
        check_groups(config, groups)
        compat.refuse_ignored_clamp(config)
        repair_graphs(config)
        guard_checkpoints()
        if config.recompute_granularity:
            keep_gradients_under_recompute()
        place = {"is_mtp_layer": is_mtp_layer, "hash_moe_layer_threshold": hash_moe_layer_threshold}
        slots = slots_for_stock(config, options, groups, place)
        arguments = compat.layer_arguments(pg_collection=groups, name=name, **place)
        with latent.for_stocks_constructor(groups, in_torch=options.dispatch(config).batch_invariant_mode):
            self._assemble(config, options, groups, slots, arguments)
        for projection in (self.fc1_latent_proj, self.fc2_latent_proj) if config.moe_latent_size else ():
            setattr(projection, compat.TP_GROUP, groups.tp)  # which older versions leave out
        self.submodules = options
        self.groups = groups
        self.is_mtp_layer = is_mtp_layer
        self.set_layer_number(layer_number)

    def _assemble(
        self,
        config: TransformerConfig,
        options: MoESubmodules,
        groups: ProcessGroupCollection,
        slots: stock.MoESubmodules,
        arguments: dict[str, Any],
    ) -> None:
        """Stock's constructor builds all but the dispatcher, so the parts and their random draws have stock's order."""
        placement = placement_of(config, groups)
        check_config(config, placement.ep_size)  # whoever's the router and the experts are
        protocol.check_partial_capture(config)
        slots.shared_experts = shared_expert_slot(config, options)
        # To stock, an overlap means that its dispatcher runs the shared expert.
        with override_attrs(stock, **_NO_DISPATCHERS), override_attrs(config, moe_shared_expert_overlap=False):
            stock.MoELayer.__init__(self, config, slots, **arguments)

        dispatch = options.dispatch(config)
        # As in stock, the rows go over `ep`, for which users set NCCL's options, and the counts over `tp_ep`.
        sending_group = groups.ep if placement.tp_size == 1 else groups.tp_ep
        self.routed = RoutedExperts(placement, sending_group, dispatch, config, options.backend, groups.tp_ep)
        if self.routed.may_cut:
            always_accumulate(self.experts)
        self._orders_gradients = bool(dispatch.max_rows_per_pass or self.routed.replica_planner)
        if protocol.rank_capacity_factor(config) is None:
            self.token_dispatcher = DispatcherView(self.routed.dispatcher, config, groups, placement.local_experts)
        else:
            self.token_dispatcher = RankCapacity(self.routed.dispatcher, config, groups, placement, self.router)
        if config.cuda_graph_impl != "none":
            self.token_dispatcher.traffic.is_warming_up = protocol.is_warming_up

    def forward(
        self,
        hidden_states: Tensor,
        intermediate_tensors: tuple | None = None,
        *,
        padding_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        packed_seq_params: object = None,
        replay_topk_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        """[s, b, H] -> `(output, None)`: the bias is already added. `padding_mask` is [b, s], True = padding.

        Under CUDA graphs of a part of the layer, the results are those that Megatron's protocol asks for.
        """
        if self.training and self.tp_group.size() > 1 and not self.config.sequence_parallel:
            raise ValueError("To train an MoE layer with tensor parallelism, set sequence_parallel=True.")
        check_unpatched(self)
        if self.token_dispatcher.group is not None and (wrapper := active_ddp()) is not None:
            check_not_replicated(self.experts, self.token_dispatcher.group, wrapper)
        for_router = {
            "input_ids": input_ids,
            "packed_seq_params": packed_seq_params,
            "replay_topk_idx": replay_topk_idx,
            "cu_seqlens": cu_seqlens,
        }
        has_graphs = self.config.cuda_graph_impl != "none"
        in_parts = intermediate_tensors is not None or (has_graphs and protocol.signals_partial_capture(self.config))

        def run(x: Tensor) -> Any:
            with (
                protocol.counting_real_calls(self) if has_graphs else nullcontext(),
                safe_for_selective_checkpointing(),
            ):
                return self._run_stages(x, padding_mask, for_router, in_parts, intermediate_tensors)

        if self.moe_layer_recompute and self.training and not in_parts:
            return compat.checkpoint(lambda x: run(x)[0], self.config, self.tp_group, hidden_states), None
        return run(hidden_states)

    def _run_stages(
        self,
        x: Tensor,
        padding_mask: Tensor | None,
        for_router: dict[str, Any],
        in_parts: bool,  # whether CUDA graphs hold the start of the layer
        handed_on: tuple | None,  # local graphs call once for each part, with the results of the part before
    ) -> Any:
        parts = _ALL_PARTS if handed_on is None else self.fwd_execution_map
        padding = None if padding_mask is None else sequence_first(padding_mask)
        state = None
        if not in_parts:
            x = x.contiguous()  # so that the router and the experts keep one tensor between them for backward
            state = MicrobatchState(self._local_experts(), padding, x.shape[:-1])
            if not self._has_run and self.token_dispatcher.group is not None:
                self._check_agreement(x.device)
        shared: Tensor | None = None

        def run_shared() -> None:
            nonlocal shared
            shared = run_shared_expert(self.shared_experts_compute, x, padding)

        # A graph of the start of the layer holds the shared expert, unless Megatron's own field says otherwise.
        fills_wait = self.config.moe_shared_expert_overlap or (self.routed.options.overlap_chunks > 1 and not in_parts)
        overlaps_shared = self.use_shared_expert and fills_wait and handed_on is None
        if "route" in parts:
            if self.use_shared_expert and not overlaps_shared:
                run_shared()
            try:
                probs, expert_ids = self.route(x, padding_mask, **for_router)
                tokens, probs = self.preprocess(x, probs, expert_ids, padding_mask, state=state)
            except compat.PartialCaptureSignal as signal:  # Transformer Engine's capture ends at that stage
                return signal.get_early_return_outputs(x, shared)
            if handed_on is not None:
                return tokens, probs, shared

        if "expert_compute" in parts:
            if handed_on is not None:
                tokens, probs = handed_on
                if compat.GRAPHS_REUSE_INPUTS:  # later graphs may use this memory, which the experts may keep
                    tokens = tokens.clone()
            rows, probs = self.dispatch(tokens, probs, state=state, overlap_fn=run_shared if overlaps_shared else None)
            rows, _ = self.routed_experts_compute(rows, probs, state=state)
            # `postprocess` belongs to this part, since the last graph is not told which tokens are padding.
            return self.postprocess(self.combine(rows, state=state), shared, state=state), None

        y, shared = handed_on or ()
        return y if shared is None else y + shared

    # The stages. Without a `state`, each finds it in the tensors of the stage before, as handoff.py describes.

    @compat.graphed_stage("shared_experts_compute")
    def shared_experts_compute(self, hidden_states: Tensor) -> Any:
        if self.shared_experts is None:
            return None
        expert: Callable[[Tensor], Any] = self.shared_experts
        if self.routed.options.batch_invariant_mode:
            expert = batch_invariant(expert, self.submodules.backend)
        with stage_range("shared_expert"):
            if self.shared_experts_recompute and self.training:
                return compat.checkpoint(expert, self.config, self.tp_group, hidden_states)
            return expert(hidden_states)

    @compat.graphed_stage("route")
    def route(
        self,
        hidden_states: Tensor,
        padding_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        *,
        replay_topk_idx: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """[s, b, H] -> the weights and ids [T, k], in place of stock's two [T, E] tensors."""
        padding = None if padding_mask is None else sequence_first(padding_mask)
        with stage_range("route"), nullcontext() if replay_topk_idx is None else self._replaying(replay_topk_idx):
            ids, weights = call_router(self.router, self.config, hidden_states, padding, input_ids=input_ids, **options)
        return weights, ids

    @compat.graphed_stage("preprocess")
    def preprocess(
        self,
        hidden_states: Tensor,
        probs: Tensor,
        routing_map: Tensor,
        padding_mask: Tensor | None = None,
        *,
        state: MicrobatchState | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """Starts the exchange of counts. Returns the tokens, narrowed if the experts are latent, and their weights."""
        with stage_range("dispatch"):
            own = state or MicrobatchState(
                self._local_experts(), sequence_first(padding_mask), hidden_states.shape[:-1]
            )
            if self.config.moe_latent_size:
                hidden_states = latent.projections_of(self).narrow(hidden_states, own.padding)
            tokens = as_tokens(hidden_states)
            routing = Routing(routing_map, probs)
            if state is None:
                routing = at_least_fp32(routing)
            else:
                routing = self.routed.link_backward(hidden_states, routing, own.experts)
            own.expert_ids = routing_map
            own.counts = self.routed.count(tokens, routing, own.experts)
            if state is not None:
                return tokens, routing.weights
            if protocol.frees_input_of_graphed_preprocess(self.config) or self._schedule_frees_inputs():
                tokens = tokens.clone()
            return tokens.view(hidden_states.shape), handoff.pack(routing.weights, own)

    def dispatch(
        self,
        hidden_states: Tensor,
        probs: Tensor,
        *,
        state: MicrobatchState | None = None,
        overlap_fn: Callable[[], None] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Waits for the counts. Returns the rows [R, H] that this rank receives, and their weights [R, k]."""
        with stage_range("dispatch"):
            own = state
            if own is None:
                counts_length = self.routed.dispatcher.counts_length
                probs, own = handoff.unpack(probs, self._local_experts(), hidden_states.shape[:-1], counts_length)
                hidden_states = hidden_states.flatten(0, -2)
            routing = Routing(own.expert_ids, probs)
            view = self.token_dispatcher
            budget = None
            if isinstance(view, RankCapacity):
                routing, budget = view.before_dispatch(routing, own.experts.module.training)
            if self.routed.may_cut:
                check_experts_for_chunks(self.config, self.routed.options, own.experts.module)
            if self._orders_gradients:
                own.gradient_order = reserve_gradient_order()
            received, own.batch = self.routed.dispatch(hidden_states, routing, own.experts, own.counts, overlap_fn)
            if budget is not None:
                received = view.after_dispatch(received, budget)
            if state is None and own.batch.chunks and self._schedule_frees_inputs():  # these are still the input
                received = replaced(received, rows=received.rows.clone())
            own.expert_ids = received.expert_ids
            own.num_routes = received.num_routes
            return received.rows, received.weights if state else handoff.attach(received.weights, own)

    def routed_experts_compute(
        self, hidden_states: Tensor, probs: Tensor, *, state: MicrobatchState | None = None
    ) -> tuple[Tensor, None]:
        """[R, H] -> [R, H]."""
        own = state or handoff.state_of(probs)
        deferring: AbstractContextManager = nullcontext()
        if state is None:
            if own.expert_ids.is_cuda:  # the schedule runs this stage on another stream than the others
                own.expert_ids.record_stream(torch.cuda.current_stream())
            if self._schedule_frees_inputs():
                hidden_states = hidden_states.clone()
            deferring = deferring_wgrad(own.experts.module, self.config.delay_wgrad_compute)
        with stage_range("experts"), deferring:
            received = Received(hidden_states, own.expert_ids, probs, own.num_routes)
            if own.batch.chunks and compat.is_fsdp_2_unit(own.experts.module):
                rows = compute_in_one_call(self.routed, received, own.batch, own.experts)
            else:
                rows = self.routed.compute(received, own.batch, own.experts)
            if own.gradient_order is not None:
                rows = with_ordered_gradients(rows, own.experts.module, own.gradient_order)
        if self.installed and not self.is_announced:  # only now is the back end known
            announce(self)
        return rows if state else handoff.attach(rows, own), None

    def combine(self, output: Tensor, *, state: MicrobatchState | None = None) -> Tensor:
        """[R, H] -> [s, b, H]."""
        own = state or handoff.state_of(output)
        with stage_range("combine"):
            y = self.routed.combine(output, own.batch)
        if state is None and own.batch.chunks and self._schedule_frees_inputs():
            y = y.clone()
        y = y.view(*own.shape, y.shape[1])
        return y if state else handoff.attach(y, own)

    def postprocess(
        self, output: Tensor, shared_expert_output: Tensor | None, *, state: MicrobatchState | None = None
    ) -> Tensor:
        if not self.config.moe_latent_size and shared_expert_output is None:
            return output
        padding = (state or handoff.state_of(output)).padding
        y = latent.projections_of(self).widen(output, padding) if self.config.moe_latent_size else output
        if shared_expert_output is None:
            return y
        return y + (shared_expert_output if padding is None else without_padding(shared_expert_output, padding))

    def _local_experts(self) -> LocalExperts:
        experts = self.experts
        overlaps = getattr(self.config, "overlap_dispatch_backward_with_experts_wgrad", False)
        if isinstance(experts, MegatronExperts) and not experts.has_outside_code():
            return LocalExperts(experts, experts, can_replicate=True, can_defer_wgrad=True, overlaps_wgrad=overlaps)
        is_ours = isinstance(experts, MegatronExperts)
        compute = partial(run_stock_experts, experts, self.num_local_experts, self.submodules.backend)
        return LocalExperts(
            experts, compute, can_defer_wgrad=is_ours, overlaps_wgrad=overlaps, recompute=RecomputeWithTracker
        )

    def _check_agreement(self, device: torch.device) -> None:
        """Ranks whose configs differ would hang in the router's collectives, before they could find out."""
        router = find_router(self.router)
        if router is not None and router.router_parts.balancer.has_collectives:
            self.routed.dispatcher.check_agreement(device)
        self._has_run = True

    def _schedule_frees_inputs(self) -> bool:
        """Then a stage's input must not be a tensor that is kept for backward."""
        return compat.SCHEDULE_FREES_INPUTS and self.config.overlap_moe_expert_parallel_comm

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Megatron's loop loads again with `strict=False` when a key has no place, which would drop the adapters."""
        if not hasattr(self.experts, "lora") and any(key.startswith(prefix + ADAPTERS) for key in state_dict):
            raise unexpected_adapters(prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _replaying(self, expert_ids: Tensor) -> AbstractContextManager:
        replay = getattr(self.router, "router_replay", None)
        return nullcontext() if replay is None else RouterReplay.replay_indices_for_call(replay, expert_ids)


class OnStockDispatcher(StockStages, MoELayer):  # type: ignore[misc]
    """What a layer is if it keeps Megatron's dispatcher."""


@cache
def on_stock_dispatcher(kind: type) -> type[MoELayer]:
    """A subclass, of either layer, keeps its own methods, and `super()` then leads to `StockStages`."""
    if issubclass(kind, OnStockDispatcher):
        return kind
    if kind is MoELayer:
        return OnStockDispatcher
    return type(kind.__name__, (kind, OnStockDispatcher), {"__module__": kind.__module__})
