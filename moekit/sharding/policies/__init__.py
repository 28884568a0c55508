"""The policies, by the `model_type` of their family's config."""

from moekit.sharding.policies.bloom import BLOOM
from moekit.sharding.policies.llama import LLAMA
from moekit.sharding.policies.mixtral import MIXTRAL
from moekit.sharding.policies.qwen3_moe import QWEN3_MOE
from moekit.sharding.policy import Policy

POLICIES = {"bloom": BLOOM, "llama": LLAMA, "mixtral": MIXTRAL, "qwen3_moe": QWEN3_MOE}


def register_policy(model_type: str, policy: Policy) -> None:
    """Have `shard` use `policy` for the models whose config has this `model_type`."""
    if not (isinstance(model_type, str) and isinstance(policy, Policy)):
        raise ValueError(
            f"register_policy takes a config's model_type and a Policy, not {model_type!r} and {policy!r}."
        )
    POLICIES[model_type] = policy
