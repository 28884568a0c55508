"""Mixtral: Llama with experts in every layer."""

from moekit.families.family import ExpertNames, Family, Upcycling
from moekit.families.settings import rate
from moekit.families.settings.attention import GROUPED_QUERIES, window
from moekit.families.settings.decoder import DECODER, SILU, SWIGLU_WITHOUT_BIASES
from moekit.families.settings.experts import experts
from moekit.families.settings.rope import ROPE
from moekit.families.settings.routing import BALANCE_LOSS, SOFTMAX_OF_CHOSEN

EXPERT_NAMES = ExpertNames(block="block_sparse_moe", projections=("w1", "w3", "w2"))
_EXPERTS = experts("num_local_experts", "intermediate_size")

MIXTRAL = Family(
    name="Mixtral",
    model_type="mixtral",
    defaults={
        "max_position_embeddings": 2**17,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
    },
    requires=SILU,
    constants=SWIGLU_WITHOUT_BIASES | SOFTMAX_OF_CHOSEN,
    settings=(
        *DECODER,
        GROUPED_QUERIES,
        ROPE,
        window(),
        _EXPERTS,
        BALANCE_LOSS,
        rate("router_jitter_noise", "moe_input_jitter_eps", off=None),
    ),
    experts=EXPERT_NAMES,
    upcycling=Upcycling(dense_types=("llama", "mistral"), settings=(window(), _EXPERTS)),
)
