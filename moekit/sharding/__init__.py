"""Training a transformers model across devices. Start at policies.py, then read engine.py."""

from moekit.sharding.engine import shard
from moekit.sharding.policies import Policy, SparseMLP, Split, register_policy
from moekit.sharding.sharded import ShardedModel

__all__ = ["Policy", "ShardedModel", "SparseMLP", "Split", "register_policy", "shard"]
