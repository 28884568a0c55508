"""An optimizer's state tensors: gathered from the ranks, and put in the same row order as the weights.

The orders differ with interleaved GLU rows. Megatron saves such weights with all gate rows first, but their optimizer
state as it runs: each shard has b gate rows, then b up rows, and so on. In the weights' order the state can be cut as
they are.
"""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import Tensor

from moekit.checkpoint.files.pickles import equal_trees
from moekit.checkpoint.model.layout import Rank
from moekit.checkpoint.model.placement import Gathered, Held
from moekit.checkpoint.model.splits import Split
from moekit.checkpoint.model.tiled import Tiled
from moekit.checkpoint.model.view import Checkpoint, Hints, Optimizer
from moekit.io.messages import RunError

_GROUPED_FC1 = re.compile(r"\.(experts|shared_experts)\.linear_fc1\.(weight|bias)\d*$")


class Pieces:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.states: dict[str, Gathered] = defaultdict(Gathered)
        self.step: Any = None

    def weight(self, held: Held) -> Tiled:
        return held.cut_from(self.checkpoint.weights, self.checkpoint)

    def add(self, state: str, held: Held, tensor: Any) -> None:
        shape = self.weight(held).shape
        if not isinstance(tensor, Tiled) or tensor.shape != shape:
            found = list(tensor.shape) if isinstance(tensor, Tiled) else tensor
            raise RunError(f"Where the {state} of {held.name} should be, of {list(shape)}, it has {found}.")
        for name, own in zip(held.names, tensor.unbind() if held.experts else [tensor], strict=True):
            self.states[state].add(name, held.shard, own)

    def add_step(self, step: Any) -> None:
        if self.step is not None and not equal_trees(self.step, step):
            raise RunError("Its parameters have taken different numbers of steps.")
        if self.step is None:
            self.step = Tiled.of(step.load().clone()) if isinstance(step, Tiled) else step

    def join(self, hints: Hints) -> dict[str, dict[str, Tiled]]:
        traits = self.checkpoint.traits
        layout = self.checkpoint.layout
        return {state: each.join(traits, layout, not hints.ignore_copies) for state, each in self.states.items()}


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
