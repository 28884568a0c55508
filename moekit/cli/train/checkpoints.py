"""A run's checkpoints: Megatron's `torch_dist`, in folders that are named as Megatron names them.

A folder gets its name only once every rank has written its part, so one that has such a name is whole.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from torch.distributed.checkpoint import CheckpointException

from moekit.checkpoint.arguments import own_entry
from moekit.checkpoint.companions import SAVED_TOKENIZER
from moekit.checkpoint.folders import TRACKER
from moekit.checkpoint.formats.torch_dist import METADATA
from moekit.checkpoint.pickles import no_further_classes
from moekit.checkpoint.run_config import as_arguments
from moekit.cli.train.restore import open_stored, restore
from moekit.cli.train.tokenizer import HuggingFaceTokenizer, Tokenizer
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
        stored = open_stored(folder, as_arguments({"model": _fields(gpt)}))
        wanted = _state(gpt, optimizer, stored.common.get(METADATA) or _METADATA, is_loading=True)
        state = restore(wanted, stored)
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
    return as_arguments({"model": _fields(gpt)}) | {
        "position_embedding_type": "rope",
        "rotary_base": gpt.rotary_base,
        "rotary_percent": gpt.rotary_percent,
        "use_rope_scaling": False,
        "max_position_embeddings": gpt.max_sequence_length,
        "untie_embeddings_and_output_weights": True,
        "vocab_size": vocab_size,
        "make_vocab_size_divisible_by": 1,
    }


def _fields(gpt: GPTModel) -> dict[str, Any]:
    return {name: _plain(value) for name, value in vars(gpt.config).items()}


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
