"""Llama, the one dense family."""

from moekit.families.family import Family
from moekit.families.settings.attention import GROUPED_QUERIES
from moekit.families.settings.decoder import DECODER, OFF, SILU, SWIGLU_WITHOUT_BIASES
from moekit.families.settings.rope import ROPE

LLAMA = Family(
    name="Llama",
    model_type="llama",
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    requires=SILU | {"attention_bias": OFF, "mlp_bias": OFF},
    constants=SWIGLU_WITHOUT_BIASES | {"num_experts": None},
    settings=(*DECODER, GROUPED_QUERIES, ROPE),
)
