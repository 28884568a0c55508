"""A layer's router and experts, from its spec, config and process groups."""

import copy
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import nn

from moekit.distributed.placement import ExpertPlacement
from moekit.megatron import compat
from moekit.megatron.checkpoints.old_defaults import note_changed_defaults
from moekit.megatron.statistics import count_calls
from moekit.megatron.submodules import MoESubmodules


def build_router(
    config: TransformerConfig,
    options: MoESubmodules,
    groups: ProcessGroupCollection,
    is_mtp_layer: bool,
    hash_moe_layer_threshold: int | None,
) -> nn.Module:
    if "router" in options.kept:
        arguments = compat.router_arguments(
            is_mtp_layer=is_mtp_layer, hash_moe_layer_threshold=hash_moe_layer_threshold
        )
        kept = options.stock_parts().router(config=config, pg_collection=groups, **arguments)
        return count_calls(kept, config.num_moe_experts)
    router = options.router(
        config,
        groups,
        is_mtp_layer=is_mtp_layer,
        hash_moe_layer_threshold=hash_moe_layer_threshold,
        per_document_loss=options.per_document_loss,
        stock_weights=_draws_as_stock(config, options),
        bias=config.add_bias_linear if options.router_bias is None else options.router_bias,
        group_score=options.group_score or "topk_sum",
        backend=options.backend,
        device=torch.device("cpu" if config.use_cpu_initialization else torch.cuda.current_device()),
    )
    if options.dispatch(config).batch_invariant_mode:
        router.make_batch_invariant()
    if options.had_other_defaults:
        note_changed_defaults(router, options.router_bias, options.group_score)
    return router


def build_experts(
    config: TransformerConfig, options: MoESubmodules, groups: ProcessGroupCollection, name: str | None
) -> nn.Module:
    if options.why_stock_experts(config):
        count = placement_of(config, groups).experts_per_rank
        slot = options.stock_parts().experts
        return compat.build(slot, count, config, pg_collection=groups, name=name and f"{name}.experts")
    stock_weights = _draws_as_stock(config, options)
    with nullcontext() if stock_weights else torch.device("cpu"):  # which stock takes for the default device
        return options.experts(
            config, groups, options.linears(), stock_weights, backend=options.backend, dispatch=options.dispatch(config)
        )


def build_shared_expert(
    config: TransformerConfig, options: MoESubmodules, groups: ProcessGroupCollection, name: str | None
) -> nn.Module:
    own = copy.copy(config)
    own.moe_shared_expert_overlap = False  # or it would leave its collectives to stock's dispatcher
    slot = options.stock_parts().shared_experts
    if options.dispatch(config).batch_invariant_mode:
        slot = options.shared_expert_in_torch(config)
        own.gradient_accumulation_fusion &= compat.can_fuse_gradients(compat.open_slot(slot)[1].linear_fc1)
    settings = {"config": own, "pg_collection": groups, "gate": config.moe_shared_expert_gate}
    return compat.build(slot, **settings, name=name and f"{name}.shared_experts")


def _draws_as_stock(config: TransformerConfig, options: MoESubmodules) -> bool:
    """On the meta device, each of stock's linears has to know how to draw its own weights, when Megatron-FSDP asks."""
    return options.initial_weights == "stock" or config.init_model_with_meta_device


def placement_of(config: TransformerConfig, groups: ProcessGroupCollection) -> ExpertPlacement:
    return ExpertPlacement.over(config.num_moe_experts, groups.ep, groups.expt_tp)


def check_config(config: TransformerConfig, groups: ProcessGroupCollection) -> None:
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
    if groups.tp_ep.rank() != placement_of(config, groups).rank:
        raise ValueError('moekit needs "tp" before "ep" in the order given to initialize_model_parallel.')
    fused_swiglu = config.bias_activation_fusion and config.activation_func is F.silu
    if fused_swiglu and config.activation_func_clamp_value is not None and not compat.FUSED_SWIGLU_CLAMPS:
        raise ValueError(
            "With bias_activation_fusion, this megatron-core ignores activation_func_clamp_value for SwiGLU, "
            "and moekit would not. Unset one of them."
        )
