"""Interleaved GLU rows. Megatron saves such weights with all gate rows first, but their optimizer state as it runs.

There, each shard has b gate rows, then b up rows, and so on. The view keeps the state in the weights' order, so that it
can be cut as they are.
"""

import re
from dataclasses import replace

from torch import Tensor

from moekit.checkpoint.model.layout import Rank
from moekit.checkpoint.model.splits import Split
from moekit.checkpoint.model.tiled import Tiled
from moekit.checkpoint.model.view import Checkpoint, Optimizer
from moekit.io.messages import RunError

_GROUPED_FC1 = re.compile(r"\.(experts|shared_experts)\.linear_fc1\.(weight|bias)\d*$")


def in_weights_order(checkpoint: Checkpoint, optimizer: Optimizer) -> Optimizer:
    return _reordered(checkpoint, optimizer, to_running=False)


def in_running_order(checkpoint: Checkpoint, optimizer: Optimizer) -> Optimizer:
    return _reordered(checkpoint, optimizer, to_running=True)


def _reordered(checkpoint: Checkpoint, optimizer: Optimizer, to_running: bool) -> Optimizer:
    args = checkpoint.args
    blocks = {"experts": args.get("moe_mlp_glu_interleave_size"), "shared_experts": None}
    if args.get("use_grouped_gemm_for_shared_expert"):
        blocks["shared_experts"] = args.get("moe_shared_expert_glu_interleave_size")
    if not any(blocks.values()):
        return optimizer

    def reordered(name: str, state: Tiled) -> Tiled:
        traits = checkpoint.traits[name]
        match = _GROUPED_FC1.search(traits.spelling)
        if not match or not (block := blocks[match[1]]) or traits.split != Split(0, 2):
            return state
        return _permuted(name, state, checkpoint.layout.shard(name, Rank())[1], block, to_running)

    tensors = optimizer.tensors.items()
    return replace(optimizer, tensors={key: {name: reordered(name, own[name]) for name in own} for key, own in tensors})


def _permuted(name: str, state: Tiled, shards: int, block: int, to_running: bool) -> Tiled:
    """In either order, the whole tensor has the first halves of all shards, and then their second halves."""
    if state.shape[0] % (2 * shards * block):
        raise RunError(f"{name} is {list(state.shape)}, so {shards} shards cannot interleave it in blocks of {block}.")
    within_shard = (2, -1, block) if to_running else (-1, 2, block)

    def load() -> Tensor:
        by_shard = state.load().unflatten(0, (2, shards, -1)).transpose(0, 1).flatten(1, 2)
        by_shard = by_shard.unflatten(1, within_shard).transpose(1, 2).flatten(1, 3)
        return by_shard.unflatten(1, (2, -1)).transpose(0, 1).flatten(0, 2)

    return Tiled.lazy(state.shape, state.dtype, load)
