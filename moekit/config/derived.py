"""What several fields of a config mean together. It may be an `MoEConfig` or a `TransformerConfig`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

BALANCE_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")


def init_methods(config: Any) -> tuple[Callable[[Tensor], object], Callable[[Tensor], object]]:
    """The initialisers of a layer's input side (the router and the first GEMM) and of its output side."""
    first = config.init_method or partial(torch.nn.init.normal_, std=config.init_method_std)
    return first, config.output_layer_init_method or first


class GroupLimit(NamedTuple):
    """A token may use the experts of only `kept_groups` out of `num_groups` equal runs of consecutive experts."""

    num_groups: int
    kept_groups: int
    default_score: str


def group_limit(config: Any, ep_size: int) -> GroupLimit | None:
    """The limit that the config puts on each token's experts, or None if all are allowed."""
    # The device limit comes first because TransformerConfig also copies it into the group fields.
    if config.moe_router_topk_limited_devices:
        limit = GroupLimit(ep_size, config.moe_router_topk_limited_devices, "max")
    elif config.moe_router_group_topk and config.moe_router_num_groups:
        limit = GroupLimit(config.moe_router_num_groups, config.moe_router_group_topk, "topk_sum")
    else:
        return None
    return limit if limit.kept_groups < limit.num_groups else None


def balance_coefficients(config: Any) -> dict[str, float]:
    """The balance losses that are switched on, by name."""
    kinds = config.moe_router_load_balancing_type
    coefficients = config.moe_aux_loss_coeff
    pairs = zip(as_list(kinds), as_list(coefficients), strict=True)
    return {kind: coefficient for kind, coefficient in pairs if kind in BALANCE_LOSSES and coefficient}


def quantile_scope(config: Any) -> str | None:
    """None without quantile balancing."""
    if config.moe_router_load_balancing_type != "quantile_balancing":
        return None
    return getattr(config, "moe_router_quantile_balancing_estimation_scope", "micro_batch")


def tanh_clamps(config: Any) -> tuple[float | None, float | None]:
    """The scale of the activation's input or gate, and that of the up units. megatron-core 0.16.1 has neither."""
    first = getattr(config, "activation_func_tanh_clamp_scale", None)
    return first, getattr(config, "activation_func_tanh_clamp_scale_linear", None)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
