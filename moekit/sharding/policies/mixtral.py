"""Mixtral: Llama with an MoE block in each layer."""

from dataclasses import replace

from moekit.sharding.policies.llama import ATTENTION, LLAMA
from moekit.sharding.policy import SparseMLP

_EXPERT = "block_sparse_moe.experts.{}"

MIXTRAL = replace(
    LLAMA,
    splits={"self_attn": ATTENTION},
    moe=SparseMLP(
        stored_as={
            "mlp.gate.weight": ("block_sparse_moe.gate.weight",),
            "mlp.experts.gate_up_proj": (f"{_EXPERT}.w1.weight", f"{_EXPERT}.w3.weight"),
            "mlp.experts.down_proj": (f"{_EXPERT}.w2.weight",),
        }
    ),
)
