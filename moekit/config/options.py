"""`MoEConfig`, and the checks that it shares with Megatron's `TransformerConfig`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.config.megatron_fields import REFUSED

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

Config: TypeAlias = "MoEConfig | TransformerConfig"

BACKENDS = ("auto", "cpu", "grouped_mm", "triton")
BALANCE_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")
SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
GROUP_SCORES = ("max", "top2_sum", "topk_sum")
ROUTER_DTYPES = {None: None, "fp32": torch.float32, "fp64": torch.float64}


@dataclass(kw_only=True)
class MoEConfig:
    """The options of an MoE layer, with the names and meanings of Megatron's `TransformerConfig`.

    The router reads its options at each call, so a training script may change them on a live config.
    """

    hidden_size: int
    num_moe_experts: int

    # Experts
    ffn_hidden_size: int | None = None  # 4 * hidden_size if unset
    moe_ffn_hidden_size: int | None = None  # ffn_hidden_size if unset
    gated_linear_unit: bool = False
    activation_func: Callable[[Tensor], Tensor] = F.gelu
    activation_func_clamp_value: float | None = None
    glu_linear_offset: float = 0.0
    add_bias_linear: bool = True
    moe_apply_probs_on_input: bool = False
    moe_grouped_gemm: bool = True
    gradient_accumulation_fusion: bool = False  # add weight gradients straight to `main_grad`, where there is one

    # Shared expert
    moe_shared_expert_intermediate_size: int | None = None
    moe_shared_expert_gate: bool = False
    moe_shared_expert_overlap: bool = False

    # Router
    moe_router_topk: int = 2
    moe_router_score_function: str = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_topk_scaling_factor: float | None = None
    moe_router_topk_limited_devices: int | None = None
    moe_router_num_groups: int | None = None
    moe_router_group_topk: int | None = None
    moe_router_dtype: str | None = None
    moe_input_jitter_eps: float | None = None
    moe_router_force_load_balancing: bool = False

    # Capacity
    moe_expert_capacity_factor: float | None = None
    moe_token_drop_policy: str = "probs"
    moe_pad_expert_input_to_capacity: bool = False

    # Balancing
    moe_router_enable_expert_bias: bool = False
    moe_router_bias_update_rate: float = 1e-3
    moe_router_load_balancing_type: str | list[str] = "aux_loss"
    moe_aux_loss_coeff: float | list[float] = 0.0
    moe_z_loss_coeff: float | None = None
    calculate_per_token_loss: bool = False

    moe_token_dispatcher_type: str = "alltoall"

    # Parameters
    params_dtype: torch.dtype = torch.float32
    perform_initialization: bool = True
    init_method_std: float = 0.02
    init_method: Callable[[Tensor], object] | None = None  # normal(0, init_method_std) if unset
    output_layer_init_method: Callable[[Tensor], object] | None = None  # init_method if unset

    # Options that Megatron lacks
    router_bias: bool = False
    group_score: str | None = None  # "max" for a device limit and "topk_sum" for a group limit if unset
    backend: str = "auto"
    max_rows_per_pass: int | None = None

    def __post_init__(self) -> None:
        if self.ffn_hidden_size is None:
            self.ffn_hidden_size = 4 * self.hidden_size
        if self.moe_ffn_hidden_size is None:
            self.moe_ffn_hidden_size = self.ffn_hidden_size
        if self.moe_router_topk_limited_devices and self.moe_router_group_topk:
            raise ValueError("Set moe_router_topk_limited_devices or moe_router_group_topk, not both.")
        check_choice("group_score", self.group_score, (None, *GROUP_SCORES))
        check_choice("backend", self.backend, BACKENDS)
        check_choice("moe_token_dispatcher_type", self.moe_token_dispatcher_type, ("alltoall", "allgather"))
        check_count("max_rows_per_pass", self.max_rows_per_pass, optional=True)
        check_config(self, ep_size=1)


def init_methods(config: Config) -> tuple[Callable[[Tensor], object], Callable[[Tensor], object]]:
    """The initialisers of a layer's input side (the router and the first GEMM) and of its output side."""
    first = config.init_method or partial(torch.nn.init.normal_, std=config.init_method_std)
    return first, config.output_layer_init_method or first


class GroupLimit(NamedTuple):
    """A token may use the experts of only `keep` out of `num_groups` equal runs of consecutive experts."""

    num_groups: int
    keep: int
    default_score: str


def group_limit(config: Config, ep_size: int) -> GroupLimit | None:
    """The limit that the config puts on each token's experts, or None if all are allowed."""
    # The device limit comes first because TransformerConfig also copies it into the group fields.
    if config.moe_router_topk_limited_devices:
        limit = GroupLimit(ep_size, config.moe_router_topk_limited_devices, "max")
    elif config.moe_router_group_topk and config.moe_router_num_groups:
        limit = GroupLimit(config.moe_router_num_groups, config.moe_router_group_topk, "topk_sum")
    else:
        return None
    return limit if limit.keep < limit.num_groups else None


def balance_coefficients(config: Config) -> dict[str, float]:
    """The balance losses that are switched on, by name."""
    kinds, coefficients = config.moe_router_load_balancing_type, config.moe_aux_loss_coeff
    pairs = zip(_as_list(kinds), _as_list(coefficients), strict=True)
    return {kind: coefficient for kind, coefficient in pairs if kind in BALANCE_LOSSES and coefficient}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def check_values(config: Config, allowed: Mapping[str, tuple[object, ...]], who: str = "moekit") -> None:
    """A config that lacks a field counts as having the first of its `allowed` values."""
    for name, values in allowed.items():
        if (value := getattr(config, name, values[0])) not in values:
            raise ValueError(f"{who} does not support {name}={value!r}. Set it to {_either(values)}.")


def check_config(config: Config, ep_size: int) -> None:
    """Raise a `ValueError` that names the field if a layer over `ep_size` ranks cannot honour `config`.

    The router repeats this whenever the config has changed.
    """
    check_values(config, REFUSED)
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
    kinds, coefficients = config.moe_router_load_balancing_type, config.moe_aux_loss_coeff
    if kinds == "sinkhorn":
        check_values(config, _WITH_SINKHORN, "Sinkhorn balancing")
    elif any(kind not in (*BALANCE_LOSSES, "none") for kind in _as_list(kinds)):
        raise ValueError(
            f"moekit does not support moe_router_load_balancing_type={kinds!r}. "
            f"Set it to 'sinkhorn', or to {_either((*BALANCE_LOSSES, 'none'))} or a list of those."
        )
    if len(set(_as_list(kinds))) != len(_as_list(coefficients)) or len(_as_list(kinds)) != len(_as_list(coefficients)):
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
    experts, k = config.num_moe_experts, config.moe_router_topk
    groups, kept_groups = config.moe_router_num_groups, config.moe_router_group_topk
    check_count("moe_router_topk", k)
    check_choice("moe_router_dtype", config.moe_router_dtype, tuple(ROUTER_DTYPES))
    check_choice("moe_router_score_function", config.moe_router_score_function, SCORES)
    check_choice("moe_token_drop_policy", config.moe_token_drop_policy, ("probs", "position"))
    for name in _AMOUNTS:
        for value in _as_list(getattr(config, name)):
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
    if limit and k > (allowed := limit.keep * experts // limit.num_groups):
        raise ValueError(
            f"moe_router_topk={k} is more than the {allowed} experts that {limit_field}={limit.keep} "
            "allows. Raise the limit or lower moe_router_topk."
        )


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Use {_either(choices)}.")


def check_count(name: str, value: object, optional: bool = False) -> None:
    if not (optional and value is None) and (not isinstance(value, int) or value < 1):
        raise ValueError(f"{name}={value!r} must be a whole number, 1 or more.")


def _either(choices: tuple[object, ...]) -> str:
    return " or ".join(map(repr, choices))
