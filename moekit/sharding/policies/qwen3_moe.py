"""Qwen3-MoE: Llama with an MoE block in some layers or all. Its norms of each head need no rule."""

from dataclasses import replace

from moekit.families.qwen3_moe import EXPERT_NAMES
from moekit.sharding.policies.llama import LLAMA
from moekit.sharding.policy import SparseMLP

QWEN3_MOE = replace(LLAMA, moe=SparseMLP(stored_as=EXPERT_NAMES.stored_as()))
