"""The checks of a config, which may be an `MoEConfig` or a `TransformerConfig`. Each error names its field.

Older versions of megatron-core lack the newer fields, so those are read with defaults.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from moekit.config.derived import BALANCE_LOSSES, as_list, group_limit, quantile_scope, tanh_clamps
from moekit.config.megatron_fields import REFUSED

BACKENDS = ("auto", "cpu", "grouped_mm", "triton")
SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
GROUP_SCORES = ("max", "top2_sum", "topk_sum")
ROUTER_DTYPES = {None: None, "fp32": torch.float32, "fp64": torch.float64}

_AMOUNTS = (
    "activation_func_clamp_value",
    "moe_aux_loss_coeff",
    "moe_expert_capacity_factor",
    "moe_input_jitter_eps",
    "moe_router_bias_update_rate",
    "moe_router_topk_scaling_factor",
    "moe_z_loss_coeff",
)
# Sinkhorn is a way of routing of its own. Megatron would ignore most of these beside it.
_WITH_SINKHORN: dict[str, tuple[object, ...]] = {
    "moe_aux_loss_coeff": (0,),
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_scaling_factor": (None, 1),
    **dict.fromkeys(
        ("moe_router_group_topk", "moe_router_topk_limited_devices", "moe_expert_capacity_factor"), (None,)
    ),
}
_WITH_QUANTILES: dict[str, tuple[object, ...]] = {
    "moe_aux_loss_coeff": (0,),
    "moe_router_enable_expert_bias": (False,),
    "moe_router_group_topk": (None,),
    "moe_router_topk_limited_devices": (None,),
}
_WITH_GLOBAL_QUANTILES: dict[str, tuple[object, ...]] = {
    "moe_router_score_function": ("sigmoid",),
    "moe_router_quantile_balancing_ema": (0,),
}
# With these, a token's experts depend on the other tokens, or on random numbers that follow its place.
_WITH_BATCH_INVARIANCE: dict[str, tuple[object, ...]] = {
    "moe_expert_capacity_factor": (None,),
    "moe_expert_rank_capacity_factor": (None,),
    "moe_input_jitter_eps": (None,),
    "moe_router_force_biased": (None,),
    "moe_router_force_load_balancing": (False,),
}


def check_values(config: object, allowed: Mapping[str, tuple[object, ...]], who: str = "moekit") -> None:
    """A config that lacks a field counts as having the first of its `allowed` values."""
    for name, values in allowed.items():
        if (value := getattr(config, name, values[0])) not in values:
            raise ValueError(f"{who} does not support {name}={value!r}. Set it to {either(values)}.")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Use {either(choices)}.")


def check_count(name: str, value: object, optional: bool = False, least: int = 1) -> None:
    if not (optional and value is None) and (not isinstance(value, int) or value < least):
        raise ValueError(f"{name}={value!r} must be a whole number, {least} or more.")


def either(choices: tuple[object, ...]) -> str:
    return " or ".join(map(repr, choices))


def check_config(config: Any, ep_size: int) -> None:
    """Raise a `ValueError` that names the field if a layer over `ep_size` ranks cannot honour `config`.

    The router repeats this whenever one of its options has changed.
    """
    for name, (values, reason) in REFUSED.items():
        if (value := getattr(config, name, values[0])) not in values:
            raise ValueError(
                f"moekit does not support {name}={value!r}: {reason}. "
                f"Set it to {either(values)}, or keep Megatron's own layer."
            )
    for name in ("hidden_size", "num_moe_experts", "moe_ffn_hidden_size"):
        check_count(name, getattr(config, name))
    if config.num_moe_experts % ep_size:
        raise ValueError(
            f"num_moe_experts={config.num_moe_experts} is not divisible by the {ep_size} expert-parallel ranks."
        )
    _check_activation(config)
    check_count("moe_shared_expert_intermediate_size", config.moe_shared_expert_intermediate_size, optional=True)
    _check_routing(config, ep_size)
    _check_balancing(config)
    check_count("moe_mlp_glu_interleave_size", getattr(config, "moe_mlp_glu_interleave_size", None), optional=True)
    _check_tanh_clamps(config)
    _check_latent(config)
    _check_hash_layers(config)
    if scope := quantile_scope(config):
        _check_quantiles(config, scope)


def check_batch_invariance(config: Any) -> None:
    check_values(config, _WITH_BATCH_INVARIANCE, "batch_invariant_mode")
    if config.moe_router_load_balancing_type == "sinkhorn":
        raise ValueError(
            "batch_invariant_mode does not support moe_router_load_balancing_type='sinkhorn', which routes each token "
            "by the whole batch. Set it to 'aux_loss' or 'none'."
        )


def _check_balancing(config: Any) -> None:
    kinds = config.moe_router_load_balancing_type
    coefficients = config.moe_aux_loss_coeff
    if kinds == "sinkhorn":
        check_values(config, _WITH_SINKHORN, "Sinkhorn balancing")
    elif kinds != "quantile_balancing" and any(kind not in (*BALANCE_LOSSES, "none") for kind in as_list(kinds)):
        raise ValueError(
            f"moekit does not support moe_router_load_balancing_type={kinds!r}. "
            f"Set it to 'sinkhorn' or 'quantile_balancing', or to {either((*BALANCE_LOSSES, 'none'))} "
            "or a list of those."
        )
    if len(set(as_list(kinds))) != len(as_list(coefficients)) or len(as_list(kinds)) != len(as_list(coefficients)):
        raise ValueError(f"moe_aux_loss_coeff={coefficients!r} needs one number for each different name in {kinds!r}.")
    if config.moe_router_enable_expert_bias and config.moe_router_score_function == "softmax":
        raise ValueError("moe_router_enable_expert_bias needs moe_router_score_function='sigmoid' or 'sqrtsoftplus'.")


def _check_activation(config: Any) -> None:
    function = config.activation_func
    if not callable(function) or (isinstance(function, torch.nn.Module) and list(function.parameters())):
        raise ValueError(f"activation_func={function!r} must be a function without parameters, such as F.silu.")
    if function is F.gelu and getattr(config, "use_te_activation_func", False):
        raise ValueError(
            "moekit does not support use_te_activation_func=True with GELU, where it means the tanh form. "
            "Set it to False, and activation_func to partial(F.gelu, approximate='tanh') for the same numbers."
        )


def _check_routing(config: Any, ep_size: int) -> None:
    experts = config.num_moe_experts
    k = config.moe_router_topk
    groups = config.moe_router_num_groups
    kept_groups = config.moe_router_group_topk
    check_count("moe_router_topk", k)
    check_choice("moe_router_dtype", config.moe_router_dtype, tuple(ROUTER_DTYPES))
    check_choice("moe_router_score_function", config.moe_router_score_function, SCORES)
    check_choice("moe_token_drop_policy", config.moe_token_drop_policy, ("probs", "position"))
    for name in _AMOUNTS:
        for value in as_list(getattr(config, name)):
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise ValueError(f"{name}={value!r} must be a number, zero or more.")
    if config.moe_apply_probs_on_input and k != 1:
        raise ValueError(f"moe_apply_probs_on_input=True needs moe_router_topk=1, not {k}.")
    if config.moe_pad_expert_input_to_capacity and config.moe_expert_capacity_factor is None:
        raise ValueError("moe_pad_expert_input_to_capacity=True needs a moe_expert_capacity_factor.")
    if k > experts:
        raise ValueError(f"moe_router_topk={k} is more than num_moe_experts={experts}.")
    softmax = config.moe_router_score_function == "softmax" and config.moe_router_load_balancing_type != "sinkhorn"
    if k == 1 and softmax and not config.moe_router_pre_softmax:
        raise ValueError(
            "moe_router_topk=1 needs moe_router_pre_softmax=True: "
            "a softmax over one logit is always 1, so the router would never learn."
        )

    limit_field = "moe_router_group_topk"
    if config.moe_router_topk_limited_devices:
        limit_field = "moe_router_topk_limited_devices"
        check_count(limit_field, config.moe_router_topk_limited_devices)
    elif kept_groups:
        check_count(limit_field, kept_groups)
        if groups is None or groups < kept_groups or experts % groups:
            raise ValueError(
                f"moe_router_num_groups={groups} must divide num_moe_experts={experts} "
                f"and be at least moe_router_group_topk={kept_groups}."
            )
    limit = group_limit(config, ep_size)
    if limit and k > (allowed := limit.kept_groups * experts // limit.num_groups):
        raise ValueError(
            f"moe_router_topk={k} is more than the {allowed} experts that {limit_field}={limit.kept_groups} "
            "allows. Raise the limit or lower moe_router_topk."
        )


def check_offloading(config: Any) -> None:
    """Megatron checks its own config, which may also name modules outside the MoE layer."""
    if not config.fine_grained_activation_offloading:
        return
    modules = config.offload_modules
    if not modules or isinstance(modules, str):
        raise ValueError(
            f"fine_grained_activation_offloading needs a list for offload_modules, like ['moe_act'], not {modules!r}."
        )
    for module in modules:
        check_choice("offload_modules", module, ("expert_fc1", "moe_act", "fused_group_mlp"))
    check_values(config, {"moe_grouped_gemm": (True,)}, "fine_grained_activation_offloading")
    check_count("min_offloaded_tensor_size", config.min_offloaded_tensor_size, least=0)


def _check_tanh_clamps(config: Any) -> None:
    name = "activation_func_tanh_clamp_scale"
    scale, up_scale = tanh_clamps(config)
    for field, value in ((name, scale), (f"{name}_linear", up_scale)):
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"{field}={value!r} must be a positive number.")
    if up_scale is not None and (scale is None or not config.gated_linear_unit):
        raise ValueError(f"{name}_linear needs {name} and gated_linear_unit=True.")
    if scale is None:
        return
    check_values(config, {"activation_func_clamp_value": (None,)}, name)
    if config.gated_linear_unit and config.activation_func is not F.silu:
        raise ValueError(f"With gated_linear_unit, {name} needs activation_func=F.silu, whose linear factor it clamps.")


def _check_latent(config: Any) -> None:
    check_count("moe_latent_size", config.moe_latent_size, optional=True)
    if getattr(config, "moe_use_norm_before_up_proj", False):
        if config.moe_latent_size is None:
            raise ValueError("moe_use_norm_before_up_proj=True needs a moe_latent_size.")
        check_choice("normalization", config.normalization, ("LayerNorm", "RMSNorm"))


def _check_hash_layers(config: Any) -> None:
    if count := getattr(config, "moe_num_hash_layers", 0):
        check_count("moe_num_hash_layers", count)
        check_count("hash_moe_vocab_size", config.hash_moe_vocab_size)


def _check_quantiles(config: Any, scope: str) -> None:
    if not hasattr(config, "moe_router_quantile_balancing_ema"):
        raise ValueError("This megatron-core would never update quantile_balancing's bias. It needs 0.19.")
    check_choice("moe_router_quantile_balancing_estimation_scope", scope, ("micro_batch", "global_batch"))
    check_values(config, _WITH_QUANTILES, "Quantile balancing")
    if config.moe_router_topk == config.num_moe_experts:
        raise ValueError(f"Quantile balancing needs more experts than moe_router_topk={config.moe_router_topk}.")
    ema = config.moe_router_quantile_balancing_ema
    if not (isinstance(ema, int | float) and 0 <= ema <= 1):
        raise ValueError(f"moe_router_quantile_balancing_ema={ema!r} must be a number from 0 to 1.")
    if scope == "global_batch":
        check_values(config, _WITH_GLOBAL_QUANTILES, "Quantile balancing over the global batch")
        check_count("moe_router_qb_num_bins", config.moe_router_qb_num_bins, least=2)
