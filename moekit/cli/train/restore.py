"""Megatron's `dist_checkpointing.load`, on moekit's reader. Megatron's own runs any pickle that the files hold."""

from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace, merge
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, apply_factory_merges
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess
from megatron.core.dist_checkpointing.utils import extract_sharded_base
from torch import Tensor

from moekit.checkpoint.formats import dcp
from moekit.checkpoint.formats.torch_dist import take_common
from moekit.checkpoint.pickles import Foreign
from moekit.checkpoint.tiled import Tiled
from moekit.io.messages import RunError


def restore(wanted: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The saved values of the sharded state dictionary `wanted`, whose tensors are filled in place."""
    stored = dcp.read_own(folder)
    state = _built(take_common(folder, stored.objects, allowed=()))
    sharded, unsaved, factories = load_preprocess(wanted)
    sharded, _ = extract_sharded_base(sharded)

    def read(entry: ShardedTensor | ShardedObject) -> Any:
        if isinstance(entry, ShardedObject) and entry.unique_key in stored.objects:
            return _built(stored.objects[entry.unique_key]())
        if isinstance(entry, ShardedTensor) and entry.key in stored.tensors:
            return _fill(entry, stored.tensors[entry.key])
        raise RunError(f"It lacks {entry.key}.")

    dict_list_map_inplace(read, sharded)
    merge(state, unsaved)
    merge(state, sharded)
    return apply_factory_merges(state, factories)


def _fill(shard: ShardedTensor, whole: Tiled) -> Tensor:
    if whole.shape != tuple(shard.global_shape):
        raise RunError(f"{shard.key} is {list(whole.shape)} in it, but {list(shard.global_shape)} in the model.")
    sizes = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    values = whole.box(shard.global_offset, sizes).load()
    return shard.data.detach().copy_(values.reshape(shard.data.shape))


def _built(tree: Any) -> Any:
    """With tensors in place of the reader's lazy ones."""

    def build(value: Any) -> Any:
        if isinstance(value, Foreign):
            raise RunError(f"It holds {'.'.join(value.origin)}, which moekit does not write. It was not run.")
        return value.load().clone() if isinstance(value, Tiled) else value  # a view would keep its file open

    return dict_list_map_inplace(build, tree)
