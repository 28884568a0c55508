"""The families of transformers models, as data. `checkpoint`, `upcycle` and `sharding` all go by these descriptors.

A new family is one descriptor like `MIXTRAL`, and its entry in `FAMILIES`. Nothing here imports torch or transformers.
"""

import json
from collections.abc import Mapping
from typing import Any

from moekit.families.family import ExpertNames, Family, Upcycling
from moekit.families.fields import flag, number
from moekit.families.settings.decoder import (
    DECODER,
    GROUPED_QUERIES,
    LATENT_ATTENTION,
    LATENT_ROPE,
    MULTI_TOKEN_PREDICTION,
    MULTIPLIERS,
    PARTIAL_ROPE,
    ROPE,
    WINDOW_BY_LAYER,
    window,
)
from moekit.families.settings.experts import (
    BALANCE_LOSS,
    FIRST_LAYERS_ARE_DENSE,
    GATED_SHARED_EXPERT,
    JITTER,
    LISTED_LAYERS_ARE_DENSE,
    SCALED_CHOICE_AMONG_GROUPS,
    SEQUENCE_BALANCE_LOSS,
    SHARED_EXPERTS,
    SIGMOID_WITH_BIAS,
    SOFTMAX_OF_CHOSEN,
    SOFTMAX_OF_CHOSEN_OR_ALL,
    experts,
)
from moekit.io.messages import RunError

SWIGLU_WITHOUT_BIASES = {"normalization": "RMSNorm", "swiglu": True, "add_bias_linear": False}
SILU = {"hidden_act": ("silu", "swish")}
OFF = (None, False)

MIXTRAL_NAMES = ExpertNames(block="block_sparse_moe", projections=("w1", "w3", "w2"))
QWEN3_MOE_NAMES = ExpertNames()

_MIXTRAL_EXPERTS = experts("num_local_experts", "intermediate_size")
_QWEN_DEFAULTS = {"max_position_embeddings": 2**15, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_QWEN_WINDOW = window(switch="use_sliding_window")
_QWEN_EXPERTS = (experts("num_experts", "moe_intermediate_size"), LISTED_LAYERS_ARE_DENSE)
_QWEN2_EXPERTS = (*_QWEN_EXPERTS, GATED_SHARED_EXPERT, SOFTMAX_OF_CHOSEN_OR_ALL)
_QWEN3_EXPERTS = (*_QWEN_EXPERTS, SOFTMAX_OF_CHOSEN_OR_ALL)
_DEEPSEEK_EXPERTS = (
    experts("n_routed_experts", "moe_intermediate_size"),
    FIRST_LAYERS_ARE_DENSE,
    SHARED_EXPERTS,
    *SCALED_CHOICE_AMONG_GROUPS,
    SEQUENCE_BALANCE_LOSS,
)

# Llama, the one dense family.
LLAMA = Family(
    name="Llama",
    model_type="llama",
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    requires=SILU | {"attention_bias": OFF, "mlp_bias": OFF},
    constants=SWIGLU_WITHOUT_BIASES | {"num_experts": None},
    settings=(*DECODER, GROUPED_QUERIES, ROPE),
)

# Mixtral: Llama with experts in every layer.
MIXTRAL = Family(
    name="Mixtral",
    model_type="mixtral",
    defaults={"max_position_embeddings": 2**17, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
    requires=SILU,
    constants=SWIGLU_WITHOUT_BIASES | SOFTMAX_OF_CHOSEN,
    settings=(*DECODER, GROUPED_QUERIES, ROPE, window(), _MIXTRAL_EXPERTS, BALANCE_LOSS, JITTER),
    experts=MIXTRAL_NAMES,
    upcycling=Upcycling(dense_types=("llama", "mistral"), settings=(window(), _MIXTRAL_EXPERTS)),
)

# Qwen2-MoE: biases on the queries, keys and values, and a shared expert behind a gate.
QWEN2_MOE = Family(
    name="Qwen2Moe",
    model_type="qwen2_moe",
    defaults=_QWEN_DEFAULTS | {"num_experts_per_tok": 4, "qkv_bias": True},
    requires=SILU | {"use_sliding_window": (False, None)},
    constants=SWIGLU_WITHOUT_BIASES | {"moe_router_score_function": "softmax"},
    settings=(*DECODER, GROUPED_QUERIES, flag("qkv_bias", "add_qkv_bias"), ROPE, *_QWEN2_EXPERTS, BALANCE_LOSS),
    experts=ExpertNames(shared="shared_expert", shared_gate="shared_expert_gate"),
    upcycling=Upcycling(
        dense_types=("qwen2",),
        settings=(_QWEN_WINDOW, *_QWEN2_EXPERTS),
        fields={"decoder_sparse_step": 1, "qkv_bias": True},
        has_window_by_layer=True,
    ),
)

# Qwen3-MoE: a norm on each head's queries and keys, and no shared expert.
QWEN3_MOE = Family(
    name="Qwen3Moe",
    model_type="qwen3_moe",
    defaults=_QWEN_DEFAULTS | {"num_experts_per_tok": 8, "sliding_window": 4096},
    requires=SILU | {"attention_bias": OFF},
    constants=SWIGLU_WITHOUT_BIASES | {"qk_layernorm": True, "moe_router_score_function": "softmax"},
    settings=(*DECODER, GROUPED_QUERIES, ROPE, _QWEN_WINDOW, *_QWEN3_EXPERTS, BALANCE_LOSS),
    experts=QWEN3_MOE_NAMES,
    upcycling=Upcycling(
        dense_types=("qwen3",), settings=(_QWEN_WINDOW, *_QWEN3_EXPERTS), fields={"decoder_sparse_step": 1}
    ),
)

# DeepSeek-V3, and so Kimi-K2 and Moonlight: latent attention, and sigmoid routing that a bias balances.
DEEPSEEK_V3 = Family(
    name="DeepseekV3",
    model_type="deepseek_v3",
    aliases=("kimi_k2",),
    is_released_with_code=True,
    defaults={
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "q_lora_rank": 1536,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_mtp_layers": 1,
    },
    requires={
        **SILU,
        "attention_bias": OFF,
        "rope_interleave": (True,),
        # Only the released code reads these three.
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    },
    constants=SWIGLU_WITHOUT_BIASES | SIGMOID_WITH_BIAS | {"multi_latent_attention": True, "qk_layernorm": True},
    settings=(*DECODER, *LATENT_ATTENTION, LATENT_ROPE, *_DEEPSEEK_EXPERTS, MULTI_TOKEN_PREDICTION),
    experts=ExpertNames(shared="shared_experts"),
)

# GLM-4.5: DeepSeek-V3's experts, after grouped-query attention that rotates a part of each head.
GLM4_MOE = Family(
    name="Glm4Moe",
    model_type="glm4_moe",
    defaults={
        "max_position_embeddings": 2**17,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "num_mtp_layers": 1,
    },
    requires=SILU,
    constants=SWIGLU_WITHOUT_BIASES | SIGMOID_WITH_BIAS,
    settings=(
        *DECODER,
        GROUPED_QUERIES,
        flag("attention_bias", "add_qkv_bias"),
        flag("use_qk_norm", "qk_layernorm"),
        PARTIAL_ROPE,
        *_DEEPSEEK_EXPERTS,
        MULTI_TOKEN_PREDICTION,
    ),
    experts=ExpertNames(shared="shared_experts"),
)

# gpt-oss: biases everywhere, attention sinks, a window in every other layer, and a clamped gate.
GPT_OSS = Family(
    name="GptOss",
    model_type="gpt_oss",
    defaults={
        "max_position_embeddings": 2**17,
        "rms_norm_eps": 1e-5,
        "head_dim": 64,
        "rope_theta": 150_000,
        "default_rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "sliding_window": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
    },
    requires={"attention_bias": (True,), "swiglu_alpha": (1.702,)},  # the slope of Megatron's quick GELU
    constants={
        "normalization": "RMSNorm",
        "add_bias_linear": True,
        "add_qkv_bias": True,
        "softmax_type": "learnable",
        "swiglu": False,
        "quick_geglu": True,
        "glu_linear_offset": 1.0,
        **SOFTMAX_OF_CHOSEN,
    },
    settings=(
        *DECODER,
        GROUPED_QUERIES,
        ROPE,
        WINDOW_BY_LAYER,
        _MIXTRAL_EXPERTS,
        number("swiglu_limit", "activation_func_clamp_value"),
        BALANCE_LOSS,
    ),
    experts=ExpertNames(router="router", is_stacked=True, is_interleaved=True),
)

# Granite's MoE: Mixtral with multipliers on the embedding, the attention scores, each block's output and the logits.
GRANITE_MOE = Family(
    name="GraniteMoe",
    model_type="granitemoe",
    defaults={
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "num_experts_per_tok": 2,
        **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
    },
    requires=SILU | {"attention_bias": OFF},
    constants=SWIGLU_WITHOUT_BIASES | SOFTMAX_OF_CHOSEN | {"use_mup": True},
    settings=(*DECODER, GROUPED_QUERIES, ROPE, _MIXTRAL_EXPERTS, BALANCE_LOSS, MULTIPLIERS),
    experts=ExpertNames(
        block="block_sparse_moe",
        module="block_sparse_moe",
        router="router",
        is_stacked=True,
        renamed={
            "experts.gate_up_proj": "input_linear.weight",
            "experts.down_proj": "output_linear.weight",
            "router.weight": "router.layer.weight",
        },
    ),
)

# A Megatron model becomes the first of these that can express it.
FAMILIES = (LLAMA, MIXTRAL, QWEN2_MOE, QWEN3_MOE, DEEPSEEK_V3, GLM4_MOE, GPT_OSS, GRANITE_MOE)

# By a dense model's model_type, the family that `moekit upcycle` makes of it.
UPCYCLED = {dense: family for family in FAMILIES if family.upcycling for dense in family.upcycling.dense_types}


def family_of(config: Mapping[str, Any], label: object) -> Family:
    known = {kind: family for family in FAMILIES for kind in (family.model_type, *family.aliases)}
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in known:
        raise RunError(f"{label} has model_type {json.dumps(kind)}, but only {', '.join(known)} are converted.")
    return known[kind]
