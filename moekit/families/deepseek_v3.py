"""DeepSeek-V3, and so Kimi-K2 and Moonlight: latent attention, and sigmoid routing that a bias balances."""

from moekit.families.family import ExpertNames, Family
from moekit.families.settings.attention import LATENT_ATTENTION
from moekit.families.settings.decoder import DECODER, MULTI_TOKEN_PREDICTION, OFF, SILU, SWIGLU_WITHOUT_BIASES
from moekit.families.settings.experts import FIRST_LAYERS_ARE_DENSE, SHARED_EXPERTS, experts
from moekit.families.settings.rope import LATENT_ROPE
from moekit.families.settings.routing import SCALED_CHOICE_AMONG_GROUPS, SEQUENCE_BALANCE_LOSS, SIGMOID_WITH_BIAS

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
    settings=(
        *DECODER,
        *LATENT_ATTENTION,
        LATENT_ROPE,
        experts("n_routed_experts", "moe_intermediate_size"),
        FIRST_LAYERS_ARE_DENSE,
        SHARED_EXPERTS,
        *SCALED_CHOICE_AMONG_GROUPS,
        SEQUENCE_BALANCE_LOSS,
        MULTI_TOKEN_PREDICTION,
    ),
    experts=ExpertNames(shared="shared_experts"),
)
