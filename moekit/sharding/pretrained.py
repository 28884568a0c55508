"""To and from transformers' safetensors folders."""

import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.checkpoint.files.safetensors import LazyTensor, read_tensors
from moekit.conversion.pretrained import local_folder
from moekit.conversion.settings import KEY, check_same_routing
from moekit.conversion.storage import write_model
from moekit.distributed.agreement import failing_together, from_group, on_first_rank
from moekit.io.messages import as_value_error
from moekit.io.text_files import read_json_object
from moekit.sharding.layout import Layout
from moekit.sharding.outputs import whole_over_tp
from moekit.sharding.parameters import local, my_box
from moekit.sharding.policy import Policy
from moekit.sharding.weights import first_names
from moekit.transformers_internals import HAS_ADAPTER


@torch.no_grad()
def save(folder: Path, state: dict[str, Tensor], skeleton: nn.Module, layout: Layout, options: dict[str, Any]) -> None:
    """One tensor at a time is made whole on its stage, and goes to rank 0's host memory."""
    if adapters := getattr(skeleton, "peft_config", None):
        with failing_together():
            _check_only_adapters_train(state, adapters)
        setattr(skeleton, HAS_ADAPTER, True)  # transformers then writes the adapter alone, in PEFT's format
    group = layout.pp.get_group()
    gathered = {}
    held = from_group(list(state), group)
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


def _check_only_adapters_train(state: dict[str, Tensor], adapters: dict[str, Any]) -> None:
    """PEFT puts an adapter's name into the names of all that it saves, but for biases."""
    saved = {*adapters, *("bias" for each in adapters.values() if getattr(each, "bias", "none") != "none")}
    if lost := [name for name, each in state.items() if each.requires_grad and saved.isdisjoint(name.split("."))]:
        raise ValueError(f"{lost[0]} trains, and the adapter would lack it. Name its module in modules_to_save.")


class _Piece(NamedTuple):
    """A stored tensor that is all of a parameter, or some rows of one of its experts."""

    key: str  # within the base model
    shape: tuple[int, ...]
    expert: int | None = None
    first_row: int = 0


@torch.no_grad()
def load(
    source: str | os.PathLike, state: dict[str, Tensor], skeleton: Any, policy: Policy | None, options: dict
) -> None:
    """The files are mapped, so a rank reads only the pages that hold its share."""
    with failing_together(), as_value_error():
        folder = local_folder(source, options)
        if options:
            raise ValueError(f"{min(options)} is not an option of load_pretrained.")
        config = read_json_object(folder / "config.json") if (folder / "config.json").exists() else {}
        check_same_routing(config.get(KEY), skeleton, source)
        stored, sources = _match(read_tensors(folder), skeleton, policy, source)
        if getattr(skeleton, "generation_config", None) and (folder / "generation_config.json").exists():
            settings = type(skeleton.generation_config).from_dict(read_json_object(folder / "generation_config.json"))
            vars(skeleton.generation_config).update(vars(settings))
    for name, tensor in state.items():
        target = local(tensor)
        box = my_box(tensor)
        for key, shape, expert, first_row in sources.get(name, ()):
            if expert is None:
                target.copy_(stored[key].load()[box])
            elif box[0].start <= expert < box[0].stop:
                start = max(box[1].start, first_row)
                stop = min(box[1].stop, first_row + shape[0])
                if start < stop:
                    rows = stored[key].load()[(slice(start - first_row, stop - first_row), *box[2:])]
                    target[expert - box[0].start, start - box[1].start : stop - box[1].start] = rows


def _match(
    stored: dict[str, LazyTensor], skeleton: Any, policy: Policy | None, source: object
) -> tuple[dict[str, LazyTensor], dict[str, list[_Piece]]]:
    """The files' tensors by key, and the pieces of all the model's. The files may be those of another head."""
    base = f"{getattr(skeleton, 'base_model_prefix', '')}."
    has_head = getattr(skeleton, "base_model", skeleton) is not skeleton
    files_have_head = any(name.startswith(base) for name in stored)
    outside = {name for name in stored if files_have_head and not name.startswith(base)}
    by_key = {name.removeprefix(base): tensor for name, tensor in stored.items()}
    left = dict(by_key)
    sources = dict[str, list[_Piece]]()
    names = first_names(skeleton)
    tensors = skeleton.state_dict()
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
    return by_key, sources


def _take(left: dict[str, LazyTensor], name: str, shape: torch.Size, policy: Policy | None) -> list[_Piece]:
    """Takes all of a parameter's pieces out of `left`, or none if it has none."""
    wanted = _pieces(name, shape, None if name in left else policy)
    absent = [piece.key for piece in wanted if piece.key not in left]
    if len(absent) == len(wanted):
        return []
    if absent:
        raise ValueError(f"The files lack {absent[0]}.")
    for key, expected, *_ in wanted:
        if (actual := left.pop(key).shape) != expected:
            raise ValueError(f"The stored {key} is {list(actual)}, but the model's is {list(expected)}.")
    return wanted


def _pieces(name: str, shape: torch.Size, policy: Policy | None) -> list[_Piece]:
    """How the policy says that a parameter is stored, or else whole under its own name."""
    stored_as = policy.moe.stored_as if policy is not None and policy.moe is not None else {}
    parts = re.fullmatch(r"(?P<layer>.*?\.\d+\.)(?P<within>.*)", name)
    if parts is None or parts["within"] not in stored_as:
        return [_Piece(name, shape)]
    keys = [parts["layer"] + each for each in stored_as[parts["within"]]]
    if "{}" not in keys[0]:
        return [_Piece(keys[0], shape)]
    rows = shape[1] // len(keys)
    return [
        _Piece(key.format(expert), (rows, *shape[2:]), expert, index * rows)
        for expert in range(shape[0])
        for index, key in enumerate(keys)
    ]
