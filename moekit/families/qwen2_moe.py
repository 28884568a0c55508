"""Qwen2-MoE: biases on the queries, keys and values, and a shared expert behind a gate."""

from moekit.families.family import ExpertNames, Family, Upcycling
from moekit.families.settings import flag
from moekit.families.settings.attention import GROUPED_QUERIES, window
from moekit.families.settings.decoder import DECODER, SILU, SWIGLU_WITHOUT_BIASES
from moekit.families.settings.experts import GATED_SHARED_EXPERT, LISTED_LAYERS_ARE_DENSE, experts
from moekit.families.settings.rope import ROPE
from moekit.families.settings.routing import BALANCE_LOSS, SOFTMAX_OF_CHOSEN_OR_ALL

_EXPERTS = (
    experts("num_experts", "moe_intermediate_size"),
    LISTED_LAYERS_ARE_DENSE,
    GATED_SHARED_EXPERT,
    SOFTMAX_OF_CHOSEN_OR_ALL,
)

QWEN2_MOE = Family(
    name="Qwen2Moe",
    model_type="qwen2_moe",
    defaults={
        "max_position_embeddings": 2**15,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "num_experts_per_tok": 4,
        "qkv_bias": True,
        "router_aux_loss_coef": 0.001,
    },
    requires=SILU | {"use_sliding_window": (False, None)},
    constants=SWIGLU_WITHOUT_BIASES | {"moe_router_score_function": "softmax"},
    settings=(
        *DECODER,
        GROUPED_QUERIES,
        flag("qkv_bias", "add_qkv_bias"),
        ROPE,
        *_EXPERTS,
        BALANCE_LOSS,
    ),
    experts=ExpertNames(shared="shared_expert", shared_gate="shared_expert_gate"),
    upcycling=Upcycling(
        dense_types=("qwen2",),
        settings=(window(switch="use_sliding_window"), *_EXPERTS),
        fields={"decoder_sparse_step": 1, "qkv_bias": True},
        has_window_by_layer=True,
    ),
)
