"""gpt-oss: biases everywhere, attention sinks, a window in every other layer, and a clamped gate."""

from moekit.families.family import ExpertNames, Family
from moekit.families.settings import number
from moekit.families.settings.attention import GROUPED_QUERIES, WINDOW_BY_LAYER
from moekit.families.settings.decoder import DECODER
from moekit.families.settings.experts import experts
from moekit.families.settings.rope import ROPE
from moekit.families.settings.routing import BALANCE_LOSS, SOFTMAX_OF_CHOSEN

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
        "router_aux_loss_coef": 0.001,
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
        experts("num_local_experts", "intermediate_size"),
        number("swiglu_limit", "activation_func_clamp_value"),
        BALANCE_LOSS,
    ),
    experts=ExpertNames(router="router", is_stacked=True, is_interleaved=True),
)
