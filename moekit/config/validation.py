"""The checks that `MoEConfig` shares with Megatron's `TransformerConfig`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from moekit.config.choices import BALANCE_LOSSES, ROUTER_DTYPES, SCORES, check_choice, check_count, check_values, either
from moekit.config.derived import as_list, group_limit
from moekit.config.megatron_fields import REFUSED
from moekit.config.model_checks import check_model_options

if TYPE_CHECKING:
    from moekit.config.options import Config


def check_config(config: Config, ep_size: int) -> None:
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
    check_model_options(config)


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


def _check_balancing(config: Config) -> None:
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


def _check_activation(config: Config) -> None:
    function = config.activation_func
    if not callable(function) or (isinstance(function, torch.nn.Module) and list(function.parameters())):
        raise ValueError(f"activation_func={function!r} must be a function without parameters, such as F.silu.")
    if function is F.gelu and getattr(config, "use_te_activation_func", False):
        raise ValueError(
            "moekit does not support use_te_activation_func=True with GELU, where it means the tanh form. "
            "Set it to False, and activation_func to partial(F.gelu, approximate='tanh') for the same numbers."
        )


def _check_routing(config: Config, ep_size: int) -> None:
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
