"""From a spec and a config to a layer's parts: whose each one is, and how it is built."""

import copy
import dataclasses
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import experts as stock_experts
from megatron.core.transformer.moe import moe_layer as stock
from megatron.core.transformer.moe.router import TopKRouter
from torch import nn

from moekit.config import BACKENDS, GROUP_SCORES, DispatchOptions, check_choice, check_values
from moekit.config.megatron_fields import FOR_STOCK_DISPATCHER, FOR_STOCK_EXPERTS
from moekit.config.options import INVARIANCE
from moekit.distributed.placement import ExpertPlacement
from moekit.megatron import compat
from moekit.megatron.checkpoints import note_changed_defaults
from moekit.megatron.chunks import check_config_for_chunks
from moekit.megatron.compat import open_slot
from moekit.megatron.dispatcher import class_patch
from moekit.megatron.experts import LINEARS, GroupedMLP, MegatronExperts, SequentialMLP, TEGroupedMLP
from moekit.megatron.graphs import protocol
from moekit.megatron.hook_detection import patch_on
from moekit.megatron.router import Router
from moekit.megatron.stock_routing import count_calls

_OWNERS = ("auto", "moekit", "stock")
# With these, Megatron's experts count on its dispatcher: to pad their rows, or to ask for their weights' gradients.
_BETWEEN_STOCK_PARTS: dict[str, object] = {
    "moe_router_padding_for_quantization": False,
    "overlap_dispatch_backward_with_experts_wgrad": False,
}
_FUSED_LIKE: dict[object, type[MegatronExperts]] = {
    stock_experts.SequentialMLP: GroupedMLP,
    stock_experts.TEGroupedMLP: TEGroupedMLP,
}


@dataclass(kw_only=True)
class MoESubmodules(DispatchOptions):
    """The config decides the rest. `swap_moe` describes the options."""

    experts: type[MegatronExperts] = GroupedMLP
    router: type[Router] = Router
    replaced: stock.MoESubmodules | None = None  # which has the shared expert, and stock's experts
    router_bias: bool | None = None  # None: as stock
    group_score: str | None = None  # None: as stock
    backend: str = "auto"
    per_document_loss: bool = False
    whose_experts: str = "auto"
    whose_dispatcher: str = "auto"
    initial_weights: str = "moekit"
    had_other_defaults: bool = False  # whether earlier versions built another router from the same call
    # What was found that moekit cannot stand for: the reason, by "router", "experts" or "dispatcher".
    kept: dict[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("group_score", self.group_score, (None, *GROUP_SCORES))
        check_choice("backend", self.backend, BACKENDS)
        check_choice("experts", self.whose_experts, _OWNERS)
        check_choice("dispatcher", self.whose_dispatcher, _OWNERS)
        check_choice("initial_weights", self.initial_weights, ("moekit", "stock"))
        super().__post_init__()

    def dispatch(self, config: TransformerConfig) -> DispatchOptions:
        options = self._asked_for(config)
        if protocol.captures_whole_layer(config) or protocol.rank_capacity_factor(config) is not None:
            return dataclasses.replace(options, static_dispatch=True)
        return options

    def _asked_for(self, config: TransformerConfig) -> DispatchOptions:
        """A promise of invariance holds if either a keyword or Megatron's own field asks for it."""
        fields: dict[str, Any] = {name: True for name in INVARIANCE if getattr(config, name, False)}
        return dataclasses.replace(DispatchOptions.of(self), **fields)

    def stock_parts(self) -> stock.MoESubmodules:
        return self.replaced or _local_parts()

    def shared_expert_in_torch(self, config: TransformerConfig) -> Any:
        """For `batch_invariant_mode`, which cannot reach Transformer Engine's kernels. The parameters are the same."""
        who = "With a shared expert, batch_invariant_mode"
        # A collective adds more than two ranks' parts in an order that depends on the token's place.
        check_values(config, {"tensor_model_parallel_size": (1, 2)}, who)
        check_values(config, {"use_grouped_gemm_for_shared_expert": (False,), "use_te_activation_func": (False,)}, who)
        builder, parts = open_slot(self.stock_parts().shared_experts)
        if custom := _first_custom(builder, *_linears_in(parts)):
            raise ValueError(f"{who} needs Megatron's own modules for it, and the spec has {_name(custom)}.")
        return _local_parts().shared_experts

    def linears(self) -> Any:
        """The `submodules` of the stock experts whose modules `experts` have."""
        slot, linears = open_slot(self.stock_parts().experts)
        return linears if slot is self.experts.stock_class else open_slot(_local_parts().experts)[1]

    def why_stock_experts(self, config: TransformerConfig) -> str | None:
        """None if the experts are moekit's."""
        return self._why_stock("experts", self.whose_experts, _first_set(config, FOR_STOCK_EXPERTS), config)

    def why_stock_dispatcher(self, config: TransformerConfig) -> str | None:
        field = _first_set(config, FOR_STOCK_DISPATCHER)
        if not field and config.moe_token_dispatcher_type == "flex":
            field = "moe_token_dispatcher_type"
        if not field and (between := _first_set(config, _BETWEEN_STOCK_PARTS)) and self.why_stock_experts(config):
            field = between
        if not field and protocol.captures_whole_layer(config) and self.why_stock_experts(config):
            field = "cuda_graph_impl"  # behind moekit's dispatcher, Megatron's experts need a host sync
        keeps = self._why_stock("dispatcher", self.whose_dispatcher, field, config)
        if not keeps and self.whose_dispatcher == "auto" and (patch := class_patch()):
            keeps = f"{patch} is patched"
        for name in self._asked_for(config).switched_on() if keeps else ():
            raise ValueError(f"{name} needs moekit's dispatcher, and this layer keeps Megatron's, because {keeps}.")
        if self._asked_for(config).batch_invariant_mode:
            for part, reason in (("experts", self.why_stock_experts(config)), ("router", self.kept.get("router"))):
                if reason:
                    raise ValueError(f"batch_invariant_mode needs moekit's {part}, but {reason}.")
        if self.max_rank_load and (reason := self.why_stock_experts(config)):
            raise ValueError(f"max_rank_load can replicate only moekit's experts, and these are not, because {reason}.")
        check_config_for_chunks(config, self)
        return keeps

    def _why_stock(self, part: str, owner: str, field: str | None, config: TransformerConfig) -> str | None:
        """`field` is the one, if any, that only stock's `part` implements."""
        if owner == "stock":
            return f"{part}='stock' was asked for"
        if owner == "moekit" and field:
            raise ValueError(f"{part}='moekit' does not support {_setting(config, field)}. Use {part}='auto'.")
        if owner == "moekit" and part in self.kept:
            raise ValueError(f"{part}='moekit' is not possible, because {self.kept[part]}. Use {part}='auto'.")
        return _setting(config, field) if field else self.kept.get(part)


def _setting(config: TransformerConfig, field: str) -> str:
    value = getattr(config, field)
    return f"{field}={value!r}" if isinstance(value, str | int) else f"{field}=<{type(value).__name__}>"


def _first_set(config: TransformerConfig, unset: dict[str, object]) -> str | None:
    """Megatron asks `if config.fp8`, so False is as good as None."""
    return next((name for name, off in unset.items() if (getattr(config, name, None) or off) != off), None)


def _local_parts() -> stock.MoESubmodules:
    return open_slot(get_moe_module_spec(False, 1, False))[1]


def as_ours(submodules: MoESubmodules | stock.MoESubmodules | None, config: TransformerConfig) -> MoESubmodules:
    if submodules is None:
        return MoESubmodules(experts=GroupedMLP if config.moe_grouped_gemm else SequentialMLP, had_other_defaults=True)
    return submodules if isinstance(submodules, MoESubmodules) else replacing(MoESubmodules(), submodules)


def keeping_custom_parts(options: MoESubmodules, submodules: stock.MoESubmodules) -> MoESubmodules:
    """`options` for a spec that its user cannot edit. What `swap_moe` would refuse or warn of stays as it is."""
    kept = dict(options.kept)
    if (router := open_slot(submodules.router)[0]) is not TopKRouter:
        kept["router"] = f"the spec has its own, {_name(router)}"
    if custom := _custom_experts(submodules):
        kept["experts"] = f"the spec has {_name(custom)}"
    experts = _FUSED_LIKE.get(open_slot(submodules.experts)[0], GroupedMLP)
    return dataclasses.replace(options, experts=experts, replaced=submodules, kept=kept)


def allowing_for_patched_constructor(options: MoESubmodules) -> MoESubmodules:
    """Such a patch runs as the layer is built, and may read or replace stock's dispatcher."""
    if patch := patch_on(stock.MoELayer, ("__init__",)):
        return dataclasses.replace(options, kept={"dispatcher": f"{patch} is patched"} | options.kept)
    return options


def replacing(
    options: MoESubmodules, submodules: stock.MoESubmodules, experts: type[MegatronExperts] | None = None
) -> MoESubmodules:
    """`options` for a layer in place of the stock one that has these `submodules`."""
    if (router := open_slot(submodules.router)[0]) is not TopKRouter:
        raise ValueError(f"moekit replaces only Megatron's TopKRouter, and would ignore this spec's {router}.")
    return dataclasses.replace(options, experts=experts or _experts_like(submodules), replaced=submodules)


def _experts_like(submodules: stock.MoESubmodules) -> type[MegatronExperts]:
    """The fused experts that have the parameters of those in a stock layer's `submodules`."""
    custom = _custom_experts(submodules)
    advice = "Pass experts='stock' to keep them."
    if compat.is_legacy_grouped_mlp(custom):
        warnings.warn(
            "moekit gives the legacy GroupedMLP's experts the parameters of SequentialMLP. Weights load from "
            f"a distributed checkpoint, but do not load optimizer state that GroupedMLP saved. {advice}",
            stacklevel=2,
        )
        return GroupedMLP
    if custom:
        raise ValueError(
            f"moekit replaces only Megatron's own experts and linears, and would ignore this spec's {custom}. {advice}"
        )
    return _FUSED_LIKE[open_slot(submodules.experts)[0]]


def _custom_experts(submodules: stock.MoESubmodules) -> object:
    """The class, of the experts or of a linear in them, that the fused op cannot stand for. None if there is none."""
    experts, parts = open_slot(submodules.experts)
    return _first_custom(*_linears_in(parts)) or (None if experts in _FUSED_LIKE else experts)


def _linears_in(parts: object) -> list[object]:
    return [open_slot(getattr(parts, slot))[0] for slot in LINEARS if hasattr(parts, slot)]


def _first_custom(*classes: object) -> object:
    return next((each for each in classes if not each.__module__.startswith("megatron.core.")), None)


def _name(part: object) -> str:
    return getattr(part, "__name__", type(part).__name__)


# Building the parts, which stock's constructor asks for.


def slots_for_stock(
    config: TransformerConfig, options: MoESubmodules, groups: ProcessGroupCollection, place: dict[str, Any]
) -> stock.MoESubmodules:
    """The spec's own, with moekit's router and experts unless those are kept. `place` is the layer's in its model."""
    # On the meta device, each of stock's linears has to know how to draw its own weights, when Megatron-FSDP asks.
    stock_weights = options.initial_weights == "stock" or config.init_model_with_meta_device
    dispatch = options.dispatch(config)

    def build_router(*_: Any, **__: Any) -> Router:
        router = options.router(
            config,
            groups,
            **place,
            per_document_loss=options.per_document_loss,
            stock_weights=stock_weights,
            bias=config.add_bias_linear if options.router_bias is None else options.router_bias,
            group_score=options.group_score or "topk_sum",
            backend=options.backend,
            device=torch.device("cpu" if config.use_cpu_initialization else torch.cuda.current_device()),
        )
        if dispatch.batch_invariant_mode:
            router.make_batch_invariant()
        if options.had_other_defaults:
            note_changed_defaults(router, options.router_bias, options.group_score)
        return router

    def build_kept_router(**arguments: Any) -> nn.Module:
        router = options.stock_parts().router(**arguments)
        count_calls(router, config.num_moe_experts)  # before a patch to stock's constructor can wrap it
        return router

    def build_experts(*_: Any, **__: Any) -> MegatronExperts:
        linears = options.linears()
        with nullcontext() if stock_weights else torch.device("cpu"):  # which stock takes for the default device
            return options.experts(config, groups, linears, stock_weights, backend=options.backend, dispatch=dispatch)

    slots = copy.copy(options.stock_parts())
    slots.router = build_kept_router if "router" in options.kept else build_router
    if not options.why_stock_experts(config):
        slots.experts = compat.as_slot(build_experts)
    return slots


def shared_expert_slot(config: TransformerConfig, options: MoESubmodules) -> type:
    """For a layer with moekit's dispatcher."""

    def build(**arguments: Any) -> nn.Module:
        own = copy.copy(config)
        own.moe_shared_expert_overlap = False  # or it would leave its collectives to stock's dispatcher
        slot = options.stock_parts().shared_experts
        if options.dispatch(config).batch_invariant_mode:
            slot = options.shared_expert_in_torch(config)
            own.gradient_accumulation_fusion &= compat.can_fuse_gradients(open_slot(slot)[1].linear_fc1)
        return slot(**arguments | {"config": own})

    return compat.as_slot(build)


def placement_of(config: TransformerConfig, groups: ProcessGroupCollection) -> ExpertPlacement:
    return ExpertPlacement.over(config.num_moe_experts, groups.ep, groups.expt_tp)


def check_groups(config: TransformerConfig, groups: ProcessGroupCollection) -> None:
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
