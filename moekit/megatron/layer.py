"""moekit's layer in the `mlp` slot of a Megatron transformer layer."""

import copy
import dataclasses
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe import moe_layer as stock
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.router_replay import RouterReplay
from torch import Tensor

from moekit.config import MoESpec
from moekit.distributed.placement import ExpertPlacement
from moekit.megatron import compat
from moekit.megatron.experts import MegatronExperts
from moekit.megatron.router import Router
from moekit.megatron.stages import Stages, delayed_wgrad, sequence_first
from moekit.megatron.stock_experts import run_stock_experts
from moekit.megatron.submodules import MoESubmodules, as_ours
from moekit.moe.layer import run_moe
from moekit.moe.profiling import in_stage_range
from moekit.router.padding import without_padding
from moekit.token_dispatcher.base import LocalExperts
from moekit.token_dispatcher.build import build_dispatcher


class MoELayer(Stages, stock.MoELayer):
    """Megatron's `MoELayer` by its parameters, arguments and results, computed by moekit.

    It is a subclass because `TransformerLayer` recognises MoE layers by their class.
    """

    def __new__(
        cls, config: TransformerConfig | None = None, submodules: Any = None, *args: Any, **kwargs: Any
    ) -> Self:
        """A spec names this class before there is a config, which may call for Megatron's dispatcher."""
        wants_stock = (
            cls is MoELayer and config is not None and as_ours(submodules, config).keeps_stock_dispatcher(config)
        )
        return super().__new__(_OnStockDispatcher if wants_stock else cls)  # type: ignore[arg-type]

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
        if hash_moe_layer_threshold:
            raise ValueError("moekit does not support hash-routed layers.")
        options = as_ours(submodules, config)
        groups = pg_collection or get_default_pg_collection()
        _check_config(config, groups)
        device = torch.device("cpu" if config.use_cpu_initialization else torch.cuda.current_device())
        router = options.router(
            config,
            groups,
            is_mtp_layer=is_mtp_layer,
            per_document_loss=options.per_document_loss,
            bias=options.has_router_bias(config),
            group_score=options.group_score or ("topk_sum" if options.as_stock else None),
            backend=options.backend,
            device=device,
        )
        if options.keeps_stock_experts(config):
            count = _placement(config, groups).experts_per_rank
            slot = options.stock_parts().experts
            experts = compat.build(slot, count, config, pg_collection=groups, name=name and f"{name}.experts")
        else:
            experts = options.experts(config, groups, backend=options.backend, device=device)
        self._assemble(config, options, groups, router, experts, name)
        self.submodules = options
        self.is_mtp_layer = is_mtp_layer
        self.set_layer_number(layer_number)

    def _assemble(
        self,
        config: TransformerConfig,
        options: MoESubmodules,
        groups: ProcessGroupCollection,
        router: Router,
        experts: torch.nn.Module,
        name: str | None,
    ) -> None:
        MegatronModule.__init__(self, config)  # not stock's, which builds its own parts
        self.router = router
        self.experts = experts
        self.shared_experts = None
        placement = _placement(config, groups)
        spec = MoESpec.resolve(config, placement.ep_size)
        spec = dataclasses.replace(
            spec, dispatcher_backend=options.backend, max_rows_per_pass=options.max_rows_per_pass
        )
        # As in stock, the rows go over `ep`, for which users set NCCL's options, and the counts over `tp_ep`.
        sending_group = groups.ep if placement.tp_size == 1 else groups.tp_ep
        self.token_dispatcher = build_dispatcher(config, spec, placement, sending_group, counting_group=groups.tp_ep)
        if config.moe_shared_expert_intermediate_size is not None:
            whole = copy.copy(config)
            whole.moe_shared_expert_overlap = False  # or it would leave its collectives to stock's dispatcher
            settings = {"config": whole, "pg_collection": groups, "gate": config.moe_shared_expert_gate}
            slot = options.stock_parts().shared_experts
            self.shared_experts = compat.build(slot, **settings, name=name and f"{name}.shared_experts")

        # What other parts of Megatron read from an MoE layer.
        recomputed = config.recompute_modules if config.recompute_granularity == "selective" else ()
        self.moe_layer_recompute = "moe" in recomputed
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
        *,
        padding_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        packed_seq_params: object = None,
        replay_topk_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        """[s, b, H] -> `(output, None)`: the bias is already added. `padding_mask` is [b, s], True = padding."""
        if self.training and self.tp_group.size() > 1 and not self.config.sequence_parallel:
            raise ValueError("To train an MoE layer with tensor parallelism, set sequence_parallel=True.")
        padding = sequence_first(padding_mask)
        replay = self.router.router_replay

        def compute(x: Tensor) -> Tensor:
            replays = replay is not None and replay_topk_idx is not None
            with RouterReplay.replay_indices_for_call(replay, replay_topk_idx) if replays else nullcontext():
                return run_moe(
                    x,
                    padding,
                    self.router,
                    self.token_dispatcher,
                    self._local_experts(),
                    self.shared_experts_compute if self.use_shared_expert else None,  # type: ignore[arg-type]
                    packed_seq_params=packed_seq_params,
                    cu_seqlens=cu_seqlens,
                )

        if self.moe_layer_recompute and self.training:
            return compat.checkpoint(compute, self.config, self.tp_group, hidden_states), None
        return compute(hidden_states), None

    @in_stage_range("shared_expert")
    def shared_experts_compute(self, hidden_states: Tensor) -> Tensor | None:
        if self.shared_experts is None:
            return None
        if self.shared_experts_recompute and self.training:
            return compat.checkpoint(self.shared_experts, self.config, self.tp_group, hidden_states)
        return self.shared_experts(hidden_states)

    def _local_experts(self) -> LocalExperts:
        experts = self.experts
        if isinstance(experts, MegatronExperts):
            return LocalExperts(module=experts, compute=experts)
        compute = partial(run_stock_experts, experts, self.num_local_experts, self.submodules.backend)
        return LocalExperts(module=experts, compute=compute)


class _OnStockDispatcher(MoELayer):
    """Stock's layer, with its dispatcher, shared expert and stages, around moekit's router and experts."""

    route = in_stage_range("route")(stock.MoELayer.route)
    preprocess = in_stage_range("dispatch")(stock.MoELayer.preprocess)
    dispatch = in_stage_range("dispatch")(stock.MoELayer.dispatch)
    combine = in_stage_range("combine")(stock.MoELayer.combine)
    postprocess = stock.MoELayer.postprocess
    shared_experts_compute = in_stage_range("shared_expert")(stock.MoELayer.shared_experts_compute)

    def _assemble(
        self,
        config: TransformerConfig,
        options: MoESubmodules,
        groups: ProcessGroupCollection,
        router: Router,
        experts: torch.nn.Module,
        name: str | None,
    ) -> None:
        shared = options.stock_parts().shared_experts
        places = stock.MoESubmodules(router=IdentityOp, experts=IdentityOp, shared_experts=shared)
        stock.MoELayer.__init__(self, config, places, pg_collection=groups, **({"name": name} if name else {}))
        self.router = router
        self.experts = experts
        router.register_forward_hook(_map_padding, with_kwargs=True)

    def forward(
        self, hidden_states: Tensor, *, padding_mask: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, None]:  # type: ignore[override]
        padding = sequence_first(padding_mask)
        y, _ = stock.MoELayer.forward(
            self, without_padding(hidden_states, padding), padding_mask=padding_mask, **options
        )
        return without_padding(y, padding), None

    @in_stage_range("experts")
    def routed_experts_compute(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        with delayed_wgrad(self.experts, self.config):  # in `forward` too, as stock's experts do
            return stock.MoELayer.routed_experts_compute(self, hidden_states, probs)


def _map_padding(router: Router, args: tuple, kwargs: dict[str, Any], maps: tuple[Tensor, Tensor]) -> tuple | None:
    """Megatron's dropless dispatchers count on k routes for every token. Padding's have a weight of zero."""
    padding_mask = args[1] if len(args) > 1 else kwargs.get("padding_mask")
    if padding_mask is None or kwargs.get("as_ids") or router.config.moe_expert_capacity_factor is not None:
        return None
    probs, routing_map = maps
    tokens, experts = (torch.arange(size, device=probs.device) for size in routing_map.shape)
    spread = (experts + tokens[:, None]) % len(experts) < router.config.moe_router_topk
    return probs, routing_map | (spread & padding_mask.reshape(-1, 1))


def _placement(config: TransformerConfig, groups: ProcessGroupCollection) -> ExpertPlacement:
    return ExpertPlacement.over(config.num_moe_experts, groups.ep, groups.expt_tp)


def _check_config(config: TransformerConfig, groups: ProcessGroupCollection) -> None:
    """Megatron's DDP scales gradients by the groups' sizes, so a config that disagrees is an error."""
    for field, group in (
        ("expert_model_parallel_size", groups.ep),
        ("tensor_model_parallel_size", groups.tp),
        ("expert_tensor_parallel_size", groups.expt_tp),
        ("context_parallel_size", groups.cp),
    ):
        if getattr(config, field) != group.size():
            raise ValueError(
                f"The config has {field}={getattr(config, field)}, but that process group has "
                f"{group.size()} ranks. Give initialize_model_parallel the same size."
            )
    if groups.tp_ep.rank() != _placement(config, groups).rank:
        raise ValueError('moekit needs "tp" before "ep" in the order given to initialize_model_parallel.')
    fused_swiglu = config.bias_activation_fusion and config.activation_func is F.silu
    if fused_swiglu and config.activation_func_clamp_value is not None and not compat.FUSED_SWIGLU_CLAMPS:
        raise ValueError(
            "With bias_activation_fusion, this megatron-core ignores activation_func_clamp_value for SwiGLU, "
            "and moekit would not. Unset one of them."
        )
