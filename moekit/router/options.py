"""What the router's parts are told: the options, resolved from a config that may change, and one call's batch."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moekit.config import ROUTER_DTYPES, Config, balance_coefficients, check_config, group_limit, quantile_scope
from moekit.config.checks import check_batch_invariance
from moekit.config.megatron_fields import REFUSED
from moekit.kernels.route.routing import TopK, TopKRule

Count = int | Tensor  # a number on the host where it is known there, which saves small kernels

# The layer's parameters and buffers were built from these.
_FIXED_FIELDS = (
    "batch_invariant_mode",
    "hash_moe_vocab_size",
    "moe_ep_invariant_combine",
    "moe_latent_size",
    "moe_mlp_glu_interleave_size",
    "moe_num_hash_layers",
    "moe_router_enable_expert_bias",
    "moe_router_qb_num_bins",
    "moe_router_quantile_balancing_estimation_scope",
    "moe_use_norm_before_up_proj",
)
# The fields that `RouterOptions` are made of, or that have to be checked again with them.
LIVE_FIELDS = (
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "backend",
    "calculate_per_token_loss",
    "group_score",
    "moe_apply_probs_on_input",
    "moe_aux_loss_coeff",
    "moe_expert_capacity_factor",
    "moe_input_jitter_eps",
    "moe_pad_expert_input_to_capacity",
    "moe_router_bias_update_rate",
    "moe_router_dtype",
    "moe_router_force_biased",
    "moe_router_force_load_balancing",
    "moe_router_group_topk",
    "moe_router_load_balancing_type",
    "moe_router_num_groups",
    "moe_router_pre_softmax",
    "moe_router_quantile_balancing_ema",
    "moe_router_score_function",
    "moe_router_topk",
    "moe_router_topk_limited_devices",
    "moe_router_topk_scaling_factor",
    "moe_token_drop_policy",
    "moe_z_loss_coeff",
    "use_te_activation_func",
    *_FIXED_FIELDS,
    *REFUSED,
)


class FixedOptions(NamedTuple):
    """What was decided when the router was built."""

    fields: dict[str, object]
    num_experts: int
    quantile_scope: str | None
    group_score: str | None  # this and `backend` outrank the config's, unless they are None
    backend: str | None
    by_hash: bool = False  # then nothing balances or limits the choice of experts
    batch_invariant: bool = False

    @classmethod
    def of(cls, config: Config, group_score: str | None, backend: str | None) -> Self:
        fields = {name: getattr(config, name, None) for name in _FIXED_FIELDS}
        return cls(fields, config.num_moe_experts, quantile_scope(config), group_score, backend)


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    training_rule: TopKRule
    eval_rule: TopKRule  # the same, without the losses' sums
    backend: str
    gating_dtype: torch.dtype | None  # None for the input's
    jitter: float | None
    forces_balance: bool  # this and `forced_bias` replace the logits, for benchmarks
    forced_bias: float | None
    has_hash_layers: bool  # anywhere in the model
    uses_sinkhorn: bool
    capacity_factor: float | None
    drop_policy: str
    pads_to_capacity: bool
    loss_coefficients: dict[str, float]  # of the losses that are switched on, by name
    per_token_loss: bool


def resolve_options(config: Config, ep_size: int, fixed: FixedOptions) -> RouterOptions:
    check_config(config, ep_size)
    if fixed.batch_invariant:
        check_batch_invariance(config)
    for name, value in fixed.fields.items():
        if getattr(config, name, None) != value:
            raise ValueError(f"{name} cannot change once the router is built.")
    if quantile_scope(config) != fixed.quantile_scope:
        raise ValueError("quantile_balancing cannot be switched on or off once the router is built.")
    coefficients = {} if fixed.by_hash else balance_coefficients(config)
    if config.moe_z_loss_coeff:
        coefficients["z_loss"] = config.moe_z_loss_coeff
    return RouterOptions(
        training_rule=_top_k_rule(config, ep_size, fixed, losses=True),
        eval_rule=_top_k_rule(config, ep_size, fixed, losses=False),
        backend=fixed.backend or getattr(config, "backend", "auto"),
        gating_dtype=ROUTER_DTYPES[config.moe_router_dtype],
        jitter=config.moe_input_jitter_eps,
        forces_balance=config.moe_router_force_load_balancing,
        forced_bias=getattr(config, "moe_router_force_biased", None),
        has_hash_layers=getattr(config, "moe_num_hash_layers", 0) > 0,
        uses_sinkhorn=config.moe_router_load_balancing_type == "sinkhorn" and not fixed.by_hash,
        capacity_factor=config.moe_expert_capacity_factor,
        drop_policy=config.moe_token_drop_policy,
        pads_to_capacity=config.moe_pad_expert_input_to_capacity,
        loss_coefficients=coefficients,
        per_token_loss=config.calculate_per_token_loss,
    )


def _top_k_rule(config: Config, ep_size: int, fixed: FixedOptions, losses: bool) -> TopKRule:
    k = config.moe_router_topk
    if config.moe_router_load_balancing_type == "sinkhorn" and not fixed.by_hash:
        return TopKRule(k, pre_softmax=True, losses=losses, score="sigmoid" if k == 1 else "softmax")
    num_groups = 1
    kept_groups = 1
    experts_per_group_score = 1
    if not fixed.by_hash and (limit := group_limit(config, ep_size)):
        num_groups = limit.num_groups
        kept_groups = limit.kept_groups
        group_score = fixed.group_score or getattr(config, "group_score", None) or limit.default_score
        wanted = {"max": 1, "top2_sum": 2, "topk_sum": max(k // kept_groups, 1)}  # DeepSeek-V2, V3, Megatron
        experts_per_group_score = min(wanted[group_score], fixed.num_experts // num_groups)
    return TopKRule(
        k,
        pre_softmax=config.moe_router_pre_softmax,
        scale=float(config.moe_router_topk_scaling_factor or 1),
        losses=losses,
        num_groups=num_groups,
        kept_groups=kept_groups,
        experts_per_group_score=experts_per_group_score,
        score=config.moe_router_score_function,
    )


class Noise(NamedTuple):
    clean: Tensor  # [T, E], the logits without the noise
    spread: Tensor  # [T, E], its standard deviation


class Batch(NamedTuple):
    """One call's tokens, and what the gate and the top-k have made of them."""

    options: RouterOptions
    rule: TopKRule
    training: bool
    shape: torch.Size  # of the input, without H
    padding: Tensor | None  # [T]
    cu_seqlens: Tensor | None
    num_tokens: Count  # that are not padding
    logits: Tensor  # [T, E]
    noise: Noise | None
    top_k: TopK
