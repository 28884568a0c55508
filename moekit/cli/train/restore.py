"""Megatron's `dist_checkpointing.load`, on moekit's reader. Megatron's own runs any pickle that the files hold,
and cannot give the optimizer's flat buffers another layout."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace, merge
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, apply_factory_merges
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess
from megatron.core.dist_checkpointing.utils import extract_sharded_base
from torch import Tensor

from moekit.checkpoint.api import read
from moekit.checkpoint.arguments import COUNTED_ENDS, ENDS, EP, ETP, PP, TP, saved_args, saved_layout
from moekit.checkpoint.formats import dcp, torch_dist
from moekit.checkpoint.pickles import Foreign
from moekit.checkpoint.tiled import Tiled
from moekit.checkpoint.transform import choose_layout, transform
from moekit.checkpoint.view import Hints
from moekit.io.messages import RunError


class Stored(NamedTuple):
    contents: dcp.Contents
    common: dict[str, Any]


def open_stored(folder: Path, args: Mapping[str, Any]) -> Stored:
    """The checkpoint, as a run with the layout of these arguments would have saved it. Its tensors stay on disk."""
    contents = dcp.read_own(folder)
    common = torch_dist.take_common(folder, contents.objects, allowed=())
    saved = saved_args(common, None, Hints())
    if all(saved.get(name) == args.get(name) for name in (TP, PP, EP, ETP, *ENDS, *COUNTED_ENDS)):
        return Stored(contents, common)

    source = read(folder)
    if source.optimizer_problem:
        raise RunError(f"Its optimizer cannot change layout. {source.optimizer_problem} Resume with {source.layout}.")
    stages = saved_layout(args, args["num_layers"], has_experts=True).stage_layers
    layout = choose_layout(source, args[TP], args[PP], args[EP], args[ETP], stages, None)
    stacks, objects, common = torch_dist.entries(transform(source, layout, "torch_dist", drop_optimizer=False))
    tensors = {key: each.whole() for key, each in stacks.items()}
    return Stored(dcp.Contents(tensors, {key: partial(objects.get, key) for key in objects}, []), common)


def restore(wanted: dict[str, Any], source: Stored) -> dict[str, Any]:
    """The saved values of the sharded state dictionary `wanted`, whose tensors are filled in place."""
    stored = source.contents
    state = _built(source.common)
    sharded, unsaved, factories = load_preprocess(wanted)
    sharded, _ = extract_sharded_base(sharded)

    def value_of(entry: ShardedTensor | ShardedObject) -> Any:
        if isinstance(entry, ShardedObject) and entry.unique_key in stored.objects:
            return _built(stored.objects[entry.unique_key]())
        if isinstance(entry, ShardedTensor) and entry.key in stored.tensors:
            return _fill(entry, stored.tensors[entry.key])
        raise RunError(f"It lacks {entry.key}.")

    dict_list_map_inplace(value_of, sharded)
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
