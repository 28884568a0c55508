"""Mixtral: Llama with an MoE block in each layer."""

from dataclasses import replace

from moekit.families.mixtral import EXPERT_NAMES
from moekit.sharding.policies.llama import ATTENTION, LLAMA
from moekit.sharding.policy import SparseMLP

MIXTRAL = replace(LLAMA, splits={"self_attn": ATTENTION}, moe=SparseMLP(stored_as=EXPERT_NAMES.stored_as()))
