"""The `TransformerConfig` fields of the model that `moekit train` builds, and which values it can train."""

from typing import Any

import torch
import torch.nn.functional as F

from moekit.cli.train.overrides import DTYPES
from moekit.cli.train.settings import Layout, Settings
from moekit.io.messages import RunError

_MAX_LAYERS = 2**16
# Fields that need Transformer Engine, Apex or a training loop other than this one.
_FIXED = {
    "transformer_impl": "local",
    "perform_initialization": True,
    "context_parallel_size": 1,
    **dict.fromkeys(("fp4", "fp8", "mtp_num_layers", "pipeline_model_parallel_layout"), None),
    "virtual_pipeline_model_parallel_size": None,
    "experimental_attention_variant": None,
    "cuda_graph_impl": "none",
    "moe_expert_rank_capacity_factor": None,  # this loop does not run a step again
    **dict.fromkeys(
        (
            "cpu_offloading",
            "enable_autocast",
            "fp32_residual_connection",
            "gradient_accumulation_fusion",
            "layernorm_zero_centered_gamma",
            "multi_latent_attention",
            "overlap_moe_expert_parallel_comm",
            "persist_layer_norm",
            "qk_clip",
        ),
        False,
    ),
}
_POSITIVE = (
    "num_layers",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "init_method_std",
    "layernorm_epsilon",
)


def config_fields(settings: Settings, layout: Layout, overrides: dict[str, Any]) -> dict[str, Any]:
    """A small Llama-like model. `--set` outranks the flags."""
    precision = _precision(settings, overrides)
    fields = {
        "num_layers": settings.layers,
        "hidden_size": settings.hidden_size,
        "num_attention_heads": settings.heads,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        **precision,
        "transformer_impl": "local",
        "num_moe_experts": settings.experts,
        "moe_ffn_hidden_size": settings.expert_size,
        "moe_router_topk": settings.top_k,
        "moe_router_pre_softmax": overrides.get("moe_router_topk", settings.top_k) == 1,
        "moe_router_topk_limited_devices": settings.limit_devices,
        "moe_aux_loss_coeff": settings.aux_loss,
        "moe_z_loss_coeff": settings.z_loss or None,
        "moe_grouped_gemm": True,
        "moe_token_dispatcher_type": "alltoall",
        "pipeline_dtype": precision["params_dtype"],
        "sequence_parallel": layout.tp > 1,
        **layout.sizes(),
    } | overrides
    _check_model(fields)
    _check_splits(settings, layout, fields)
    if limit := fields["moe_router_topk_limited_devices"]:  # stock fails on a limit that does not bind
        fields["moe_router_topk_limited_devices"] = min(limit, layout.ep)
    if settings.layer == "stock" and fields["add_bias_linear"] and layout.ep == 1:
        raise RunError("Stock Megatron's experts fail with add_bias_linear at EP=1. Use --ep 2 for this comparison.")
    return fields


def _precision(settings: Settings, overrides: dict[str, Any]) -> dict[str, Any]:
    """The three fields that must agree on the dtype. It is `--dtype`, unless `--set` says otherwise through any."""
    for dtype in (DTYPES[settings.dtype], *DTYPES.values()):
        implied = {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
        if all(overrides.get(name, value) == value for name, value in implied.items()):
            return implied
    raise RunError("--set gives params_dtype, bf16 and fp16 values that contradict each other. Use --dtype.")


def _check_model(fields: dict[str, Any]) -> None:
    for name, only in _FIXED.items():
        if fields.get(name, only) != only:
            raise RunError(f"moekit train does not support {name}={fields[name]!r}. Leave it at {only!r}.")
    for name in _POSITIVE:
        if fields.get(name) is not None and fields[name] <= 0:
            raise RunError(f"{name}={fields[name]} must be more than 0.")
    for name in ("hidden_dropout", "attention_dropout"):
        if not 0 <= fields[name] < 1:
            raise RunError(f"{name}={fields[name]} must be at least 0 and less than 1.")

    layers = fields["num_layers"]
    if fields.get("no_rope_freq") and layers > _MAX_LAYERS:  # Megatron lists them before the memory can be checked
        raise RunError(f"With no_rope_freq, {layers:,} layers are over the limit of {_MAX_LAYERS:,}.")
    hidden = fields["hidden_size"]
    heads = fields["num_attention_heads"]
    if (fields.get("kv_channels") or hidden / heads) % 2:
        raise RunError(
            f"hidden_size={hidden} over {heads} attention heads must give an even head size, "
            "which rotary embeddings need."
        )
    if heads % (fields.get("num_query_groups") or heads):
        raise RunError(f"num_query_groups={fields['num_query_groups']} must divide the {heads} attention heads.")
    pattern = fields.get("moe_layer_freq", 1)
    if not (pattern >= 1 if isinstance(pattern, int) else len(pattern) == layers and set(pattern) - {0} == {1}):
        raise RunError(
            f"moe_layer_freq={pattern} must be 1 or more, or a 0 or 1 for each of the {layers} layers "
            "with at least one 1."
        )


def _check_splits(settings: Settings, layout: Layout, fields: dict[str, Any]) -> None:
    uneven_stages = any(fields.get(f"num_layers_in_{end}_pipeline_stage") for end in ("first", "last"))
    for flag, parts, name, size in (
        ("--tp", layout.tp, "--seq-length", settings.seq_length),
        ("--tp", layout.tp, "--heads", fields["num_attention_heads"]),
        ("--tp", layout.tp, "moe_shared_expert_intermediate_size", fields.get("moe_shared_expert_intermediate_size")),
        ("--tp", layout.expert_tp, "--expert-size", fields["moe_ffn_hidden_size"]),
        ("--pp", layout.pp, "--layers", None if uneven_stages else fields["num_layers"]),
    ):
        if size and size % parts:
            raise RunError(f"{flag} {parts} does not divide {name} {size}.")
    if fields["sequence_parallel"] != (layout.tp > 1):
        raise RunError("sequence_parallel goes with --tp above 1, and cannot be set apart from it.")
