"""Qwen3-MoE: a norm on each head's queries and keys, and no shared expert."""

from moekit.families.family import ExpertNames, Family, Upcycling
from moekit.families.settings.attention import GROUPED_QUERIES, window
from moekit.families.settings.decoder import DECODER, OFF, SILU, SWIGLU_WITHOUT_BIASES
from moekit.families.settings.experts import LISTED_LAYERS_ARE_DENSE, experts
from moekit.families.settings.rope import ROPE
from moekit.families.settings.routing import BALANCE_LOSS, SOFTMAX_OF_CHOSEN_OR_ALL

EXPERT_NAMES = ExpertNames()
_WINDOW = window(switch="use_sliding_window")
_EXPERTS = (experts("num_experts", "moe_intermediate_size"), LISTED_LAYERS_ARE_DENSE, SOFTMAX_OF_CHOSEN_OR_ALL)

QWEN3_MOE = Family(
    name="Qwen3Moe",
    model_type="qwen3_moe",
    defaults={
        "max_position_embeddings": 2**15,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "sliding_window": 4096,
        "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.001,
    },
    requires=SILU | {"attention_bias": OFF},
    constants=SWIGLU_WITHOUT_BIASES | {"qk_layernorm": True, "moe_router_score_function": "softmax"},
    settings=(
        *DECODER,
        GROUPED_QUERIES,
        ROPE,
        _WINDOW,
        *_EXPERTS,
        BALANCE_LOSS,
    ),
    experts=EXPERT_NAMES,
    upcycling=Upcycling(dense_types=("qwen3",), settings=(_WINDOW, *_EXPERTS), fields={"decoder_sparse_step": 1}),
)
