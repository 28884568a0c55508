"""The checks of the options that docs/models.md describes. megatron-core 0.16.1 lacks most of these fields."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch.nn.functional as F

from moekit.config.choices import check_choice, check_count, check_values
from moekit.config.derived import quantile_scope, tanh_clamps

if TYPE_CHECKING:
    from moekit.config.options import Config, MoEConfig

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


def check_model_options(config: Config) -> None:
    check_count("moe_mlp_glu_interleave_size", getattr(config, "moe_mlp_glu_interleave_size", None), optional=True)
    _check_tanh_clamps(config)
    _check_latent(config)
    _check_hash_layers(config)
    if scope := quantile_scope(config):
        _check_quantiles(config, scope)


def check_offloading(config: MoEConfig) -> None:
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
    size = config.min_offloaded_tensor_size
    if not isinstance(size, int) or size < 0:
        raise ValueError(f"min_offloaded_tensor_size={size!r} must be a whole number, 0 or more.")


def _check_tanh_clamps(config: Config) -> None:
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


def _check_latent(config: Config) -> None:
    check_count("moe_latent_size", config.moe_latent_size, optional=True)
    if getattr(config, "moe_use_norm_before_up_proj", False):
        if config.moe_latent_size is None:
            raise ValueError("moe_use_norm_before_up_proj=True needs a moe_latent_size.")
        check_choice("normalization", config.normalization, ("LayerNorm", "RMSNorm"))


def _check_hash_layers(config: Config) -> None:
    if count := getattr(config, "moe_num_hash_layers", 0):
        check_count("moe_num_hash_layers", count)
        check_count("hash_moe_vocab_size", config.hash_moe_vocab_size)


def _check_quantiles(config: Config, scope: str) -> None:
    if not hasattr(config, "moe_router_qb_num_bins"):
        raise ValueError("This megatron-core would never update quantile_balancing's bias. It needs 0.21.")
    check_choice("moe_router_quantile_balancing_estimation_scope", scope, ("micro_batch", "global_batch"))
    check_values(config, _WITH_QUANTILES, "Quantile balancing")
    if config.moe_router_topk == config.num_moe_experts:
        raise ValueError(f"Quantile balancing needs more experts than moe_router_topk={config.moe_router_topk}.")
    ema = config.moe_router_quantile_balancing_ema
    if not (isinstance(ema, int | float) and 0 <= ema <= 1):
        raise ValueError(f"moe_router_quantile_balancing_ema={ema!r} must be a number from 0 to 1.")
    if scope == "global_batch":
        check_values(config, _WITH_GLOBAL_QUANTILES, "Quantile balancing over the global batch")
        bins = config.moe_router_qb_num_bins
        if not isinstance(bins, int) or bins < 2:
            raise ValueError(f"moe_router_qb_num_bins={bins!r} must be a whole number, 2 or more.")
