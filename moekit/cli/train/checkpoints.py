"""A run's checkpoints: Megatron's `torch_dist`, in folders that are named as Megatron names them.

A folder gets its name only once every rank has written its part, so one that has such a name is whole.
Loading uses moekit's reader. Megatron's `dist_checkpointing.load` runs any pickle that the files hold, and cannot give
the optimizer's flat buffers another layout.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace, merge
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, apply_factory_merges
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess
from megatron.core.dist_checkpointing.utils import extract_sharded_base
from megatron.core.models.gpt import GPTModel
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from moekit.checkpoint.api import read
from moekit.checkpoint.files import dcp
from moekit.checkpoint.files.folders import TRACKER
from moekit.checkpoint.files.pickles import Foreign, no_further_classes
from moekit.checkpoint.formats import torch_dist
from moekit.checkpoint.formats.hf_companions import SAVED_TOKENIZER
from moekit.checkpoint.formats.torch_dist import METADATA
from moekit.checkpoint.model.tiled import Tiled
from moekit.checkpoint.model.view import Hints
from moekit.checkpoint.settings.arguments import (
    COUNTED_ENDS,
    ENDS,
    EP,
    ETP,
    PP,
    TP,
    own_entry,
    saved_args,
    saved_layout,
)
from moekit.checkpoint.settings.run_config import as_arguments
from moekit.checkpoint.transform import choose_layout, transform
from moekit.cli.train.text import HuggingFaceTokenizer, Tokenizer
from moekit.io.messages import RunError, one_line
from moekit.io.run_folder import CHECKPOINTS, checkpoint_folder, saved_steps
from moekit.io.staging import StagedFolder
from moekit.io.text_files import write_whole

_METADATA = {"distrib_optim_sharding_type": "dp_reshardable"}
_DRAFT = "unfinished"


def save(out: Path, step: int, gpt: GPTModel, optimizer: Any, vocab_size: int, tokenizer: Tokenizer | None) -> None:
    """The earlier checkpoints go once this one is whole. All ranks must call this."""
    draft = out / CHECKPOINTS / _DRAFT
    staged = StagedFolder(checkpoint_folder(out, step), draft)
    if dist.get_rank() == 0:
        staged.begin()
    dist.barrier()
    with _explained(f"Cannot write a checkpoint to {draft}"):
        args = _as_arguments(gpt, vocab_size) | ({"eos_token_id": tokenizer.end_id} if tokenizer else {})
        about = {"iteration": step, "checkpoint_version": 3.0} | own_entry(args)
        dist_checkpointing.save(_state(gpt, optimizer, _METADATA) | about, str(draft), content_metadata=_METADATA)
        if dist.get_rank() == 0 and isinstance(tokenizer, HuggingFaceTokenizer):
            tokenizer.save(draft / SAVED_TOKENIZER)
    dist.barrier()
    if dist.get_rank() == 0:
        staged.commit()
        _make_latest(out, step)


def load(out: Path, step: int, gpt: GPTModel, optimizer: Any) -> None:
    """The checkpoint may be of any layout."""
    folder = checkpoint_folder(out, step)
    with _explained(f"Cannot read the checkpoint {folder}, which may be damaged"), no_further_classes():
        stored, common = open_stored(folder, _config_as_arguments(gpt))
        wanted = _state(gpt, optimizer, common.get(METADATA) or _METADATA, is_loading=True)
        state = _restore(wanted, stored, common)
    gpt.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    dist.barrier()  # no earlier checkpoint goes until every rank has read this one
    if dist.get_rank() == 0:
        _make_latest(out, step)  # its save may have been killed before it got that far


def _make_latest(out: Path, step: int) -> None:
    """Point the tracker at a whole checkpoint, and then remove the earlier ones."""
    write_whole(out / CHECKPOINTS / TRACKER, f"{step}\n")
    draft = out / CHECKPOINTS / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    for earlier in saved_steps(out)[:-1]:
        StagedFolder(checkpoint_folder(out, earlier), draft).remove()


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise RunError(f"{problem}. {error}") from None
    except (Exception, CheckpointException) as error:  # torch's is no `Exception`, and holds each rank's own
        cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
        raise RunError(f"{problem} ({type(cause).__name__}: {one_line(cause):.300}).") from None


def _as_arguments(gpt: GPTModel, vocab_size: int) -> dict[str, Any]:
    """The model under the names of Megatron's arguments, for `moekit checkpoint`."""
    return _config_as_arguments(gpt) | {
        "position_embedding_type": "rope",
        "rotary_base": gpt.rotary_base,
        "rotary_percent": gpt.rotary_percent,
        "use_rope_scaling": False,
        "max_position_embeddings": gpt.max_sequence_length,
        "untie_embeddings_and_output_weights": True,
        "vocab_size": vocab_size,
        "make_vocab_size_divisible_by": 1,
    }


def _config_as_arguments(gpt: GPTModel) -> dict[str, Any]:
    return as_arguments({"model": {name: _plain(value) for name, value in vars(gpt.config).items()}})


def _plain(value: Any, in_list: bool = False) -> Any:
    """Numbers, text and lists of them stay. Anything else becomes text, so that no value is lost or needs a pickle."""
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if isinstance(value, list | tuple) and not in_list:
        return [_plain(each, in_list=True) for each in value]
    function = getattr(value, "func", value)  # of a partial, whose text would hold an address
    return getattr(function, "__name__", None) or str(value)


def _state(gpt: GPTModel, optimizer: Any, metadata: dict[str, Any], **options: bool) -> dict[str, Any]:
    model = gpt.sharded_state_dict()
    return {"model": model, "optimizer": optimizer.sharded_state_dict(model, metadata=dict(metadata), **options)}


def open_stored(folder: Path, args: Mapping[str, Any]) -> tuple[dcp.Contents, dict[str, Any]]:
    """Its sharded and common state, as a run with these arguments' layout would save them. Tensors stay on disk."""
    contents = dcp.read_own(folder)
    common = torch_dist.take_common(folder, contents.objects, allowed=())
    saved = saved_args(common, None, Hints())
    if all(saved.get(name) == args.get(name) for name in (TP, PP, EP, ETP, *ENDS, *COUNTED_ENDS)):
        return contents, common

    source = read(folder)
    if source.optimizer_problem:
        raise RunError(f"Its optimizer cannot change layout. {source.optimizer_problem} Resume with {source.layout}.")
    stages = saved_layout(args, args["num_layers"], has_experts=True).stage_layers
    layout = choose_layout(source, args[TP], args[PP], args[EP], args[ETP], stages, None)
    stacks, objects, common = torch_dist.entries(transform(source, layout, "torch_dist", drop_optimizer=False))
    tensors = {key: each.whole() for key, each in stacks.items()}
    return dcp.Contents(tensors, {key: partial(objects.get, key) for key in objects}, []), common


def _restore(wanted: dict[str, Any], stored: dcp.Contents, common: dict[str, Any]) -> dict[str, Any]:
    """The saved values of the sharded state dictionary `wanted`, whose tensors are filled in place."""
    state = _built(common)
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
