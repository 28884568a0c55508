"""The router's options. A training script may change them on a live config, so each call asks for them here."""

import copy
from dataclasses import dataclass

import torch

from moekit.config import ROUTER_DTYPES, Config, balance_coefficients, check_config, group_limit, quantile_scope
from moekit.config.megatron_fields import REFUSED
from moekit.kernels.routing import TopKRule

# These have given the layer its parameters and buffers.
_FIXED_FIELDS = (
    "hash_moe_vocab_size",
    "moe_latent_size",
    "moe_mlp_glu_interleave_size",
    "moe_num_hash_layers",
    "moe_router_enable_expert_bias",
    "moe_router_qb_num_bins",
    "moe_router_quantile_balancing_estimation_scope",
    "moe_use_norm_before_up_proj",
)
# The fields that `RouterOptions` are made of, or that have to be checked again with them.
_LIVE_FIELDS = (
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


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    training_rule: TopKRule
    eval_rule: TopKRule  # the same, without the losses' sums
    backend: str
    gating_dtype: torch.dtype | None  # None for the input's
    jitter: float | None
    forces_balance: bool
    uses_sinkhorn: bool
    capacity_factor: float | None
    drop_policy: str
    pads_to_capacity: bool
    loss_coefficients: dict[str, float]  # of the losses that are switched on, by name
    per_token_loss: bool


class OptionsReader:
    """Checks and resolves a config only when a live field has changed.

    `group_score` and `backend`, where given, outrank the config's.
    """

    def __init__(self, config: Config, group_score: str | None, backend: str | None) -> None:
        self._num_experts = config.num_moe_experts
        self._fixed = {name: getattr(config, name, None) for name in _FIXED_FIELDS}
        self._by_hash = False
        self._quantile_scope = quantile_scope(config)
        self._group_score = group_score
        self._backend = backend
        self._last: tuple[tuple, RouterOptions] | None = None

    def route_by_hash(self) -> None:
        """From now on, leave out all that would balance or limit a learned choice."""
        self._by_hash = True
        self._last = None

    def read(self, config: Config, ep_size: int) -> RouterOptions:
        if torch.compiler.is_compiling():  # the compiler has guards of its own
            return self._resolve(config, ep_size)
        values = ([getattr(config, name, None) for name in _LIVE_FIELDS], ep_size)
        if self._last is None or values != self._last[0]:
            self._last = (copy.deepcopy(values), self._resolve(config, ep_size))  # a list may be changed in place
        return self._last[1]

    def _resolve(self, config: Config, ep_size: int) -> RouterOptions:
        check_config(config, ep_size)
        for name, value in self._fixed.items():
            if getattr(config, name, None) != value:
                raise ValueError(f"{name} cannot change once the router is built.")
        if quantile_scope(config) != self._quantile_scope:
            raise ValueError("quantile_balancing cannot be switched on or off once the router is built.")
        coefficients = {} if self._by_hash else balance_coefficients(config)
        if config.moe_z_loss_coeff:
            coefficients["z_loss"] = config.moe_z_loss_coeff
        return RouterOptions(
            training_rule=self._rule(config, ep_size, losses=True),
            eval_rule=self._rule(config, ep_size, losses=False),
            backend=self._backend or getattr(config, "backend", "auto"),
            gating_dtype=ROUTER_DTYPES[config.moe_router_dtype],
            jitter=config.moe_input_jitter_eps,
            forces_balance=config.moe_router_force_load_balancing,
            uses_sinkhorn=config.moe_router_load_balancing_type == "sinkhorn" and not self._by_hash,
            capacity_factor=config.moe_expert_capacity_factor,
            drop_policy=config.moe_token_drop_policy,
            pads_to_capacity=config.moe_pad_expert_input_to_capacity,
            loss_coefficients=coefficients,
            per_token_loss=config.calculate_per_token_loss,
        )

    def _rule(self, config: Config, ep_size: int, losses: bool) -> TopKRule:
        k = config.moe_router_topk
        if config.moe_router_load_balancing_type == "sinkhorn" and not self._by_hash:
            return TopKRule(k, pre_softmax=True, losses=losses, score="sigmoid" if k == 1 else "softmax")
        num_groups = kept_groups = experts_per_group_score = 1
        if not self._by_hash and (limit := group_limit(config, ep_size)):
            num_groups = limit.num_groups
            kept_groups = limit.kept_groups
            group_score = self._group_score or getattr(config, "group_score", None) or limit.default_score
            wanted = {"max": 1, "top2_sum": 2, "topk_sum": max(k // kept_groups, 1)}  # DeepSeek-V2, V3, Megatron
            experts_per_group_score = min(wanted[group_score], self._num_experts // num_groups)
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
