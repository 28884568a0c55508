"""moekit's layer in the `mlp` slot of a Megatron transformer layer."""

import copy
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe import moe_layer as stock
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.router_replay import RouterReplay
from torch import Tensor, nn

from moekit.config import MoESpec
from moekit.distributed.copying import SharesGroups
from moekit.megatron import compat, latent
from moekit.megatron.announcement import announce
from moekit.megatron.building import build_experts, build_router, check_config, placement_of
from moekit.megatron.checkpoints.loading import ADAPTERS, guard_checkpoints, homeless_adapters
from moekit.megatron.experts import MegatronExperts
from moekit.megatron.gradient_order import OrderedGradients
from moekit.megatron.graphs import partial_graphs, protocol
from moekit.megatron.graphs.budget import BudgetedDispatcher
from moekit.megatron.graphs.repairs import repair_graphs
from moekit.megatron.graphs.warm_up import counting_real_calls
from moekit.megatron.recompute import keep_gradients_under_recompute
from moekit.megatron.router import Router
from moekit.megatron.router_slot import RouterSlot
from moekit.megatron.stages import Stages, delayed_wgrad, sequence_first
from moekit.megatron.stock_dispatch import check_unpatched, with_stock_steps
from moekit.megatron.stock_experts import draws_as_now, run_stock_experts
from moekit.megatron.submodules import MoESubmodules, as_ours, keeping_custom_parts
from moekit.moe.layer import run_moe
from moekit.moe.peers import check_not_replicated
from moekit.moe.profiling import in_stage_range
from moekit.router.router import without_padding
from moekit.token_dispatcher.base import LocalExperts
from moekit.token_dispatcher.build import build_dispatcher


class MoELayer(SharesGroups, Stages, stock.MoELayer):
    """Megatron's `MoELayer` by its parameters, arguments and results, computed by moekit.

    It is a subclass because `TransformerLayer` recognises MoE layers by their class.
    """

    router: Any  # outside code may replace it
    installed: MoESubmodules | None = None  # the options of `install`, if the layer was built in stock's place
    _announced = False

    def __new__(
        cls, config: TransformerConfig | None = None, submodules: Any = None, *args: Any, **kwargs: Any
    ) -> Self:
        """A spec names this class before there is a config, which may call for Megatron's dispatcher."""
        wants_stock = cls is MoELayer and config and as_ours(submodules, config).why_stock_dispatcher(config)
        return object.__new__(OnStockDispatcher if wants_stock else cls)  # type: ignore[return-value]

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
        groups = pg_collection or get_default_pg_collection()
        check_config(config, groups)
        repair_graphs(config)
        guard_checkpoints()
        if config.recompute_granularity:
            keep_gradients_under_recompute()
        router = build_router(config, options, groups, is_mtp_layer, hash_moe_layer_threshold)
        experts = build_experts(config, options, groups, name)
        self._assemble(config, options, groups, router, experts, name)
        self.submodules = options
        self.groups = groups
        self.is_mtp_layer = is_mtp_layer
        self.set_layer_number(layer_number)

    def _assemble(
        self,
        config: TransformerConfig,
        options: MoESubmodules,
        groups: ProcessGroupCollection,
        router: nn.Module,
        experts: nn.Module,
        name: str | None,
    ) -> None:
        MegatronModule.__init__(self, config)  # not stock's, which builds its own parts
        self.router = router
        if config.moe_latent_size:
            latent.add_projections(self, config, groups, name)
        self.experts = experts
        self.shared_experts = None
        placement = placement_of(config, groups)
        MoESpec.resolve(config, placement.ep_size)  # which checks it, whoever's the router and the experts are
        # As in stock, the rows go over `ep`, for which users set NCCL's options, and the counts over `tp_ep`.
        sending_group = groups.ep if placement.tp_size == 1 else groups.tp_ep
        dispatcher = build_dispatcher(
            config, options.dispatch(config), placement, sending_group, options.backend, groups.tp_ep
        )
        if options.max_rows_per_pass or (options.max_rank_load and placement.ep_size > 1):
            dispatcher = OrderedGradients(dispatcher)
        if protocol.rank_capacity_factor(config) is not None:
            dispatcher = BudgetedDispatcher(dispatcher, config, placement, router)
        self.token_dispatcher = with_stock_steps(dispatcher, config, groups, placement.local_experts)
        protocol.prepare_layer(self)
        if config.moe_shared_expert_intermediate_size is not None:
            whole = copy.copy(config)
            whole.moe_shared_expert_overlap = False  # or it would leave its collectives to stock's dispatcher
            settings = {"config": whole, "pg_collection": groups, "gate": config.moe_shared_expert_gate}
            slot = options.stock_parts().shared_experts
            self.shared_experts = compat.build(slot, **settings, name=name and f"{name}.shared_experts")

        # What other parts of Megatron read from an MoE layer.
        recomputed = config.recompute_modules if config.recompute_granularity == "selective" else ()
        self.moe_layer_recompute = "moe" in recomputed and config.cuda_graph_impl != "local"  # there the caller does
        self.shared_experts_recompute = "shared_experts" in recomputed
        self.ep_group = groups.ep
        self.tp_group = groups.tp
        self.attn_tp_group = groups.tp
        self.num_local_experts = placement.experts_per_rank
        self.local_expert_indices = list(placement.local_experts)
        self.use_shared_expert = self.shared_experts is not None
        self.shared_expert_overlap = False  # which to a schedule means that the dispatcher runs the shared expert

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
        check_not_replicated(self.experts, self.token_dispatcher.group)
        options = {"input_ids": input_ids, "packed_seq_params": packed_seq_params, "cu_seqlens": cu_seqlens}
        if intermediate_tensors is not None or protocol.signals_partial_capture(self.config):
            with counting_real_calls(self), self._replaying(replay_topk_idx):
                return partial_graphs.forward(self, hidden_states, intermediate_tensors, padding_mask, **options)

        def compute(x: Tensor) -> Tensor:
            with counting_real_calls(self), self._replaying(replay_topk_idx):
                return run_moe(
                    x,
                    sequence_first(padding_mask),
                    RouterSlot(self.router, self.config),  # type: ignore[arg-type]
                    self.token_dispatcher,
                    self._local_experts(),
                    self.shared_experts_compute if self.use_shared_expert else None,  # type: ignore[arg-type]
                    latent.projections_of(self),
                    **options,
                )

        if self.moe_layer_recompute and self.training:
            output = compat.checkpoint(compute, self.config, self.tp_group, hidden_states)
        else:
            output = compute(hidden_states)
        self._announce()
        return output, None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Megatron's loop loads again with `strict=False` when a key has no place, which would drop the adapters."""
        if "lora" not in self.experts._modules and any(key.startswith(prefix + ADAPTERS) for key in state_dict):
            raise homeless_adapters(prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _replaying(self, expert_ids: Tensor | None) -> AbstractContextManager:
        replay = getattr(self.router, "router_replay", None)
        if replay is None or expert_ids is None:
            return nullcontext()
        return RouterReplay.replay_indices_for_call(replay, expert_ids)

    @protocol.graphed_stage("shared_experts_compute")
    @in_stage_range("shared_expert")
    def shared_experts_compute(self, hidden_states: Tensor) -> Tensor | None:
        if self.shared_experts is None:
            return None
        if self.shared_experts_recompute and self.training:
            return compat.checkpoint(self.shared_experts, self.config, self.tp_group, hidden_states)
        return self.shared_experts(hidden_states)

    def _local_experts(self) -> LocalExperts:
        experts = self.experts
        if isinstance(experts, MegatronExperts) and not experts.is_touched():
            return LocalExperts(module=experts, compute=experts, can_lend=True)
        compute = partial(run_stock_experts, experts, self.num_local_experts, self.submodules.backend)
        return LocalExperts(module=experts, compute=compute, replay_draws=draws_as_now)

    def _announce(self) -> None:
        """After a call, since only then is the back end known."""
        if self.installed and not self._announced:
            self._announced = True
            announce(self)


def _stocks(method: str) -> Any:
    """Looked up at each call, so that a patch to stock's class takes effect."""
    return lambda self, *args, **kwargs: getattr(stock.MoELayer, method)(self, *args, **kwargs)


class OnStockDispatcher(MoELayer):
    """Stock's layer, with its dispatcher, shared expert and stages, around moekit's router and experts."""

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
        router: nn.Module,
        experts: nn.Module,
        name: str | None,
    ) -> None:
        protocol.check_stock_dispatcher(config, options.why_stock_dispatcher(config))
        shared = options.stock_parts().shared_experts
        places = stock.MoESubmodules(router=_slot_of(router), experts=_slot_of(experts), shared_experts=shared)
        if isinstance(router, Router):
            router.register_forward_hook(_map_padding, with_kwargs=True)
        with latent.for_stocks_constructor(config, groups):
            stock.MoELayer.__init__(self, config, places, pg_collection=groups, **({"name": name} if name else {}))

    def forward(  # type: ignore[override]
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
            results = stock.MoELayer.forward(self, hidden_states, intermediate_tensors, padding_mask, *args, **options)
        is_for_graph = intermediate_tensors is not None or isinstance(results, list)
        return results if is_for_graph else (without_padding(results[0], padding), None)

    @in_stage_range("experts")
    def routed_experts_compute(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        # Stock's `dispatch` asks for the weights' gradients as those of its input come by, if it has any.
        overlaps = getattr(self.config, "overlap_dispatch_backward_with_experts_wgrad", False)
        is_asked_later = overlaps and hidden_states.requires_grad
        with delayed_wgrad(self.experts, self.config, is_asked_later):  # in `forward` too, as stock's experts do
            output = stock.MoELayer.routed_experts_compute(self, hidden_states, probs)
        self._announce()
        return output


def _slot_of(built: nn.Module) -> type:
    """Something for a spec, from which Megatron "builds" a module that exists."""
    return type("Built", (), {"__new__": lambda *args, **kwargs: built})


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
    return probs, routing_map | (spread & unrouted)
