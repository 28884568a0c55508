"""moekit's layer in the `mlp` slot of a Megatron transformer layer."""

import warnings
from dataclasses import dataclass

import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.moe import experts as stock_experts
from megatron.core.transformer.moe import moe_layer as stock
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from moekit.config import BACKENDS, GROUP_SCORES, check_choice
from moekit.megatron.compat import is_legacy_grouped_mlp, open_slot
from moekit.megatron.experts import GroupedMLP, MegatronExperts, SequentialMLP, TEGroupedMLP
from moekit.megatron.router import Router
from moekit.moe.layer import run_moe
from moekit.token_dispatcher import build_dispatcher


@dataclass(frozen=True, kw_only=True)
class MoESubmodules:
    """What a spec decides about the layer. The config decides the rest."""

    experts: type[MegatronExperts] = GroupedMLP
    router_bias: bool | None = None  # None: as stock if `as_stock`, and otherwise no bias
    group_score: str | None = None  # None: as stock if `as_stock`, and otherwise the core's default
    backend: str = "auto"
    as_stock: bool = False

    def __post_init__(self) -> None:
        check_choice("group_score", self.group_score, (None, *GROUP_SCORES))
        check_choice("backend", self.backend, BACKENDS)


def experts_like(submodules: stock.MoESubmodules) -> type[MegatronExperts]:
    """The fused experts that have the parameters of those in a stock layer's `submodules`."""
    (experts, parts), router = open_slot(submodules.experts), open_slot(submodules.router)[0]
    for slot in ("linear_fc1", "linear_fc2") if parts else ():
        linear = open_slot(getattr(parts, slot))[0]
        if not linear.__module__.startswith("megatron.core."):
            raise ValueError(f"moekit replaces only Megatron's own linears, and would ignore this spec's {linear}.")
    if router is not TopKRouter:
        raise ValueError(f"moekit replaces only Megatron's TopKRouter, and would ignore this spec's {router}.")
    if experts is stock_experts.TEGroupedMLP:
        return TEGroupedMLP
    if is_legacy_grouped_mlp(experts):
        warnings.warn(
            "moekit gives the legacy GroupedMLP's experts the parameters of SequentialMLP. Weights load from "
            "a distributed checkpoint, but do not load optimizer state that GroupedMLP saved.",
            stacklevel=2,
        )
    elif experts is not stock_experts.SequentialMLP:
        raise ValueError(f"moekit replaces only Megatron's own experts, and would ignore this spec's {experts}.")
    return GroupedMLP


class MoELayer(stock.MoELayer):
    """Megatron's `MoELayer` by its parameters, arguments and results, computed by moekit.

    It is a subclass because `TransformerLayer` recognises MoE layers by their class.
    """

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
        MegatronModule.__init__(self, config)  # not stock's, which builds its own router and experts
        if is_mtp_layer or hash_moe_layer_threshold:
            raise ValueError("moekit does not support multi-token prediction or hash-routed layers.")
        if submodules is None:
            submodules = MoESubmodules(experts=GroupedMLP if config.moe_grouped_gemm else SequentialMLP)
        elif not isinstance(submodules, MoESubmodules):
            submodules = MoESubmodules(experts=experts_like(submodules), as_stock=True)
        groups = pg_collection or get_default_pg_collection()
        _check_groups(config, groups)

        device = torch.device("cpu" if config.use_cpu_initialization else torch.cuda.current_device())
        self.router = Router(
            config,
            ep_size=groups.ep.size(),
            bias=_has_router_bias(config, submodules),
            group_score=submodules.group_score or ("topk_sum" if submodules.as_stock else None),
            backend=submodules.backend,
            device=device,
        )
        self.token_dispatcher = build_dispatcher(config.num_moe_experts, groups.ep, submodules.backend)
        self.experts = submodules.experts(config, groups, backend=submodules.backend, device=device)
        self.moe_layer_recompute = config.recompute_granularity == "selective" and "moe" in config.recompute_modules

        # What other parts of Megatron read from an MoE layer.
        self.submodules, self.is_mtp_layer = submodules, is_mtp_layer
        self.ep_group, self.tp_group = groups.ep, groups.tp
        self.num_local_experts = self.experts.num_local_experts
        self.local_expert_indices = [self.experts.first_expert + i for i in range(self.num_local_experts)]
        self.use_shared_expert, self.shared_experts = False, None
        self.set_layer_number(layer_number)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        padding_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        packed_seq_params: object = None,
    ) -> tuple[Tensor, None]:
        """[s, b, H] -> `(output, None)`: the bias is already added. `padding_mask` is [b, s], True = padding.

        Megatron also passes `input_ids` and `packed_seq_params`, on which no supported option depends.
        """
        padding = None if padding_mask is None else padding_mask.T.bool()

        def compute(x: Tensor) -> Tensor:
            return run_moe(self.router, self.token_dispatcher, self.experts, x, padding)

        # Megatron's checkpoint is reentrant, and gives the parameters no gradient unless its input has one.
        if self.moe_layer_recompute and self.training:
            tracked = hidden_states if hidden_states.requires_grad else hidden_states.detach().requires_grad_()
            return tensor_parallel.checkpoint(compute, False, tracked), None
        return compute(hidden_states), None


def _has_router_bias(config: TransformerConfig, submodules: MoESubmodules) -> bool:
    if submodules.router_bias is not None:
        return submodules.router_bias
    if config.add_bias_linear and not submodules.as_stock:
        warnings.warn(  # attributed to this line, so that Python shows it once and not for every layer
            "With add_bias_linear, stock Megatron checkpoints hold a router bias, and this layer has none. "
            "Pass router_bias=True to the spec function to load them, or router_bias=False to silence this.",
            stacklevel=1,
        )
        return False
    return config.add_bias_linear


def _check_groups(config: TransformerConfig, groups: ProcessGroupCollection) -> None:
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
