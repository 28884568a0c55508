"""Loading a dense checkpoint's weights into one stage of the dense model.

Megatron's own loaders want all of a rank's virtual stages at once, and on 0.16.1 unpickle whatever they find.
"""

import os
from typing import TypeAlias

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import nn
from torch.distributed import ProcessGroup

from moekit.megatron.conversion.agreement import from_group
from moekit.megatron.conversion.formats import Stored, open_checkpoint

# The forms that keys take: layers stacked, a key for each layer, and also one for each half of a gated weight.
_KEY_FORMS: tuple[dict, ...] = ({}, {"non_homogeneous_layers": True}, {"singleton_local_shards": True})

Entry: TypeAlias = ShardedTensor | ShardedTensorFactory


class DenseCheckpoint:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self._stored: set[str] = set()
        self._read: set[str] = set()  # by this rank's virtual stages so far

    @torch.no_grad()
    def load(self, model: nn.Module, dp_group: ProcessGroup) -> None:
        """Each of `model`'s weights must be in the checkpoint. This runs no collective."""
        stored = open_checkpoint(self.path)
        forms = [_entries(model, form | {"dp_cp_group": dp_group}) for form in _KEY_FORMS]
        entries = max(forms, key=lambda entries: len(_keys(entries) & stored.keys))
        if missing := _keys(entries) - stored.keys:
            raise ValueError(f"The checkpoint {self.path} is not this dense model's: it lacks {_some(missing)}.")
        for entry in entries:
            _fill(entry, stored)
        self._stored, self._read = stored.keys, self._read | _keys(entries)

    def check_all_was_read(self, pp_group: ProcessGroup) -> None:
        read, self._read = set().union(*from_group(self._read, pp_group)), set()
        if homeless := self._stored - read:
            raise ValueError(f"The model has no place for {_some(homeless)} of the checkpoint {self.path}.")


def _entries(model: nn.Module, metadata: dict) -> list[Entry]:
    state = model.sharded_state_dict(metadata=metadata)  # type: ignore[operator]
    return [each for each in nested_values(state) if isinstance(each, Entry) and "_extra_state" not in each.key]


def _parts(entry: Entry) -> list[ShardedTensor]:
    return entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]


def _keys(entries: list[Entry]) -> set[str]:
    return {shard.key for entry in entries for shard in _parts(entry)}


def _fill(entry: Entry, stored: Stored) -> None:
    parts = _parts(entry)
    values = [stored.read(shard, len(parts)) for shard in parts]
    entry.data.copy_(entry.merge_fn(values) if isinstance(entry, ShardedTensorFactory) else values[0])


def _some(keys: set[str]) -> str:
    return ", ".join(sorted(keys)[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
