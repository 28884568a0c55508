"""To and from transformers' safetensors folders."""

import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.checkpoint.reader import LazyTensor, read_tensors
from moekit.conversion.pretrained import local_folder
from moekit.conversion.storage import write_model
from moekit.messages import as_value_error
from moekit.ranks import on_every_rank, on_first_rank
from moekit.sharding.layout import Layout
from moekit.sharding.outputs import whole_over_tp
from moekit.sharding.parameters import local, my_box
from moekit.sharding.policy import Policy
from moekit.sharding.weights import first_names


@torch.no_grad()
def save(folder: Path, state: dict[str, Tensor], skeleton: nn.Module, layout: Layout, options: dict[str, Any]) -> None:
    """One tensor at a time is made whole on its stage, and goes to rank 0's host memory."""
    group, held, gathered = layout.pp.get_group(), [list[str]()] * layout.stages, {}
    dist.all_gather_object(held, list(state), group)
    stage_of = {name: stage for stage, names in reversed(list(enumerate(held))) for name in names}
    leads = 0 in dist.get_process_group_ranks(group)
    for name, like in skeleton.state_dict().items():
        if stage_of.get(name) == layout.stage:
            whole = whole_over_tp(state[name]).contiguous()
            if leads and not layout.is_first:
                dist.send(whole, 0, group)
        elif name in stage_of and dist.get_rank() == 0:
            whole = like.new_empty(like.shape, device=layout.device)
            dist.recv(whole, group=group, group_src=stage_of[name])
        if name in stage_of and dist.get_rank() == 0:
            gathered[name] = whole.detach().cpu()
    on_first_rank(lambda: write_model(skeleton, folder, gathered, options))


class _Piece(NamedTuple):
    """A stored tensor that is all of a parameter, or some rows of one of its experts."""

    stored: LazyTensor
    expert: int | None = None
    first_row: int = 0


@torch.no_grad()
def load(
    source: str | os.PathLike, state: dict[str, Tensor], skeleton: nn.Module, policy: Policy | None, options: dict
) -> None:
    """The files are mapped, so a rank reads only the pages that hold its share."""
    with on_every_rank(), as_value_error():
        folder = local_folder(source, options)
        if options:
            raise ValueError(f"{min(options)} is not an option of load_pretrained.")
        sources = _match(read_tensors(folder), skeleton, policy, source)
    for name, tensor in state.items():
        target, box = local(tensor), my_box(tensor)
        for stored, expert, first_row in sources.get(name, ()):
            if expert is None:
                target.copy_(stored.load()[box])
            elif box[0].start <= expert < box[0].stop:
                start, stop = max(box[1].start, first_row), min(box[1].stop, first_row + stored.shape[0])
                if start < stop:
                    rows = stored.load()[(slice(start - first_row, stop - first_row), *box[2:])]
                    target[expert - box[0].start, start - box[1].start : stop - box[1].start] = rows


def _match(
    stored: dict[str, LazyTensor], skeleton: Any, policy: Policy | None, source: object
) -> dict[str, list[_Piece]]:
    """For the whole model, on every rank. As in `from_pretrained`, the files may be those of another head."""
    base = f"{getattr(skeleton, 'base_model_prefix', '')}."
    has_head = getattr(skeleton, "base_model", skeleton) is not skeleton
    files_have_head = any(name.startswith(base) for name in stored)
    outside = {name for name in stored if files_have_head and not name.startswith(base)}
    left = {name.removeprefix(base): tensor for name, tensor in stored.items()}
    sources, names, tensors = dict[str, list[_Piece]](), first_names(skeleton), skeleton.state_dict()
    for name, like in tensors.items():
        if pieces := _take(left, name.removeprefix(base), like.shape, policy):
            sources.setdefault(names[name], pieces)

    for name in tensors:
        if names[name] not in sources:
            if policy is None or not has_head or name.startswith((base, f"{policy.lm_head}.")):
                raise ValueError(f"{source} lacks {name}.")
            warnings.warn(f"{source} has no {name}, which starts at random.", stacklevel=5)
    computed = {name.rpartition(".")[2] for name in names.keys() - tensors.keys()}  # old files hold RoPE's buffers
    if unused := [name for name in left.keys() - outside if name.rpartition(".")[2] not in computed]:
        raise ValueError(f"The model has no place for {min(unused)} of {source}.")
    return sources


def _take(left: dict[str, LazyTensor], name: str, shape: torch.Size, policy: Policy | None) -> list[_Piece]:
    """Takes a parameter's pieces out of `left`, where it is stored under its own name or as the policy says."""
    stored_as = policy.moe.stored_as if policy is not None and policy.moe is not None else {}
    parts = re.fullmatch(r"(.*?\.\d+\.)(.*)", name)
    patterns = [parts[1] + each for each in stored_as.get(parts[2], ())] if parts and name not in left else []
    wanted: dict[str, tuple] = {patterns[0] if patterns else name: (tuple(shape), None, 0)}
    if patterns and "{}" in patterns[0]:
        rows = shape[1] // len(patterns)
        wanted = {
            pattern.format(expert): ((rows, *shape[2:]), expert, index * rows)
            for expert in range(shape[0])
            for index, pattern in enumerate(patterns)
        }
    if absent := [key for key in wanted if key not in left]:
        if len(absent) < len(wanted):
            raise ValueError(f"The files lack {absent[0]}.")
        return []
    for key, (expected, _, _) in wanted.items():
        if left[key].shape != expected:
            raise ValueError(f"The stored {key} is {list(left[key].shape)}, but the model's is {list(expected)}.")
    return [_Piece(left.pop(key), expert, first_row) for key, (_, expert, first_row) in wanted.items()]
