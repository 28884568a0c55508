"""Loading a dense checkpoint's weights into one stage of the dense model.

Megatron's own loaders want all of a rank's virtual stages at once, and on 0.16.1 unpickle whatever they find.
"""

import os
from typing import TypeAlias

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.checkpoint.api import read
from moekit.checkpoint.formats.torch_dist import name_at
from moekit.checkpoint.model.names import some
from moekit.checkpoint.model.splits import Unknown
from moekit.checkpoint.model.tiled import Tiled, weave
from moekit.checkpoint.model.view import Checkpoint, Hints
from moekit.distributed.agreement import from_group
from moekit.io.messages import as_value_error

Entry: TypeAlias = ShardedTensor | ShardedTensorFactory


class DenseCheckpoint:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self._stored: set[str] = set()
        self._read: set[str] = set()  # by this rank's virtual stages so far

    @torch.no_grad()
    @as_value_error()
    def load(self, model: nn.Module, dp_group: ProcessGroup) -> None:
        """Each of `model`'s weights must be in the checkpoint. This runs no collective."""
        path = os.path.abspath(self.path)  # which is never taken for a name on the hub
        stored = read(path, Hints(ignore_copies=True), weights_only=True)  # or each rank reads all ranks' copies
        state = model.sharded_state_dict(metadata={"non_homogeneous_layers": True, "dp_cp_group": dp_group})  # type: ignore[operator]
        entries = [each for each in nested_values(state) if isinstance(each, Entry) and "_extra_state" not in each.key]
        names = {_name(shard) for entry in entries for shard in _parts(entry)}
        if missing := names - stored.weights.keys():
            raise ValueError(f"The checkpoint {self.path} is not this dense model's: it lacks {some(missing)}.")
        for entry in entries:
            parts = _parts(entry)
            values = [_values(stored, shard, len(parts)) for shard in parts]
            entry.data.copy_(entry.merge_fn(values) if isinstance(entry, ShardedTensorFactory) else values[0])
        self._stored = set(stored.weights)
        self._read = self._read | names

    def check_all_was_read(self, pp_group: ProcessGroup) -> None:
        names = set().union(*from_group(self._read, pp_group))
        self._read = set()
        if unexpected := self._stored - names:
            raise ValueError(f"The model has no place for {some(unexpected)} of the checkpoint {self.path}.")


def _parts(entry: Entry) -> list[ShardedTensor]:
    """A gated weight has two."""
    return entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]


def _name(shard: ShardedTensor) -> str:
    return name_at(shard.key, shard.global_offset[: shard.prepend_axis_num])


def _values(stored: Checkpoint, shard: ShardedTensor, parts: int) -> Tensor:
    """Rows that only this model pads its vocabulary with are zero."""
    name = _name(shard)
    skip = shard.prepend_axis_num
    whole = stored.weights[name]
    split = stored.traits[name].split
    shape = tuple(shard.global_shape[skip:])
    if isinstance(split, Unknown) and split.shards > 1:
        whole = _joined(whole.unbind(), shape, parts)
    free = int(shard.allow_shape_mismatch)  # vocabularies are padded by layout
    if whole.shape[free:] != shape[free:]:
        raise ValueError(f"{name} is {list(whole.shape)} in the checkpoint, but {list(shape)} in the model.")
    own = whole.box(shard.global_offset[skip:], shard.local_shape)
    return own.load().clone()  # a view would keep its file open


def _joined(shards: list[Tiled], shape: tuple[int, ...], parts: int) -> Tiled:
    """No rule knows the tensor's split, but the model's shape for it shows the axis."""
    axes = [axis for axis, size in enumerate(shards[0].shape) if (size,) != shape[axis : axis + 1]]
    return weave(shards, parts, axes[0]) if axes else shards[0]
