"""GLM-4.5: DeepSeek-V3's experts, after grouped-query attention that rotates a part of each head."""

from moekit.families.family import ExpertNames, Family
from moekit.families.settings import flag
from moekit.families.settings.attention import GROUPED_QUERIES
from moekit.families.settings.decoder import DECODER, MULTI_TOKEN_PREDICTION, SILU, SWIGLU_WITHOUT_BIASES
from moekit.families.settings.experts import FIRST_LAYERS_ARE_DENSE, SHARED_EXPERTS, experts
from moekit.families.settings.rope import PARTIAL_ROPE
from moekit.families.settings.routing import SCALED_CHOICE_AMONG_GROUPS, SEQUENCE_BALANCE_LOSS, SIGMOID_WITH_BIAS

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
        experts("n_routed_experts", "moe_intermediate_size"),
        FIRST_LAYERS_ARE_DENSE,
        SHARED_EXPERTS,
        *SCALED_CHOICE_AMONG_GROUPS,
        SEQUENCE_BALANCE_LOSS,
        MULTI_TOKEN_PREDICTION,
    ),
    experts=ExpertNames(shared="shared_experts"),
)
