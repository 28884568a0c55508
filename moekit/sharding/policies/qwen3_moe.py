"""Qwen3-MoE: Llama with an MoE block in some layers or all. Its norms of each head need no rule."""

from dataclasses import replace

from moekit.sharding.policies.llama import LLAMA
from moekit.sharding.policy import SparseMLP

_EXPERT = "mlp.experts.{}"

QWEN3_MOE = replace(
    LLAMA,
    moe=SparseMLP(
        stored_as={
            "mlp.experts.gate_up_proj": (f"{_EXPERT}.gate_proj.weight", f"{_EXPERT}.up_proj.weight"),
            "mlp.experts.down_proj": (f"{_EXPERT}.down_proj.weight",),
        }
    ),
)
