"""To and from transformers' safetensors folders."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.checkpoint.files.safetensors import read_tensors
from moekit.checkpoint.model.tiled import Tiled, cat
from moekit.conversion.settings import KEY, check_same_routing
from moekit.conversion.storage import local_folder, take_tensor, write_model
from moekit.distributed.agreement import failing_together, from_group, on_first_rank
from moekit.io.messages import as_value_error
from moekit.io.text_files import read_json_object
from moekit.sharding.batches import whole_over_tp
from moekit.sharding.layout import Layout
from moekit.sharding.parameters import fill_share, first_names
from moekit.sharding.policies import Policy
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
        sources = _match(read_tensors(folder), skeleton, policy, source)
        if getattr(skeleton, "generation_config", None) and (folder / "generation_config.json").exists():
            settings = type(skeleton.generation_config).from_dict(read_json_object(folder / "generation_config.json"))
            vars(skeleton.generation_config).update(vars(settings))
    for name, tensor in state.items():
        if name in sources:
            fill_share(tensor, sources[name])


def _match(stored: dict[str, Tiled], skeleton: Any, policy: Policy | None, source: object) -> dict[str, Tiled]:
    """What the files have for each of the model's tensors. They may be those of another head."""
    base = f"{getattr(skeleton, 'base_model_prefix', '')}."
    has_head = getattr(skeleton, "base_model", skeleton) is not skeleton
    files_have_head = any(name.startswith(base) for name in stored)
    outside = {name for name in stored if files_have_head and not name.startswith(base)}
    left = {name.removeprefix(base): tensor for name, tensor in stored.items()}
    sources = dict[str, Tiled]()
    names = first_names(skeleton)
    tensors = skeleton.state_dict()
    for name, like in tensors.items():
        if whole := _take(left, name.removeprefix(base), like.shape, policy):
            sources.setdefault(names[name], whole)

    for name in tensors:
        if names[name] not in sources:
            if policy is None or not has_head or name.startswith((base, f"{policy.lm_head}.")):
                raise ValueError(f"{source} lacks {name}.")
            warnings.warn(f"{source} has no {name}, which starts at random.", stacklevel=5)
    computed = {name.rpartition(".")[2] for name in names.keys() - tensors.keys()}  # old files hold RoPE's buffers
    if unused := [name for name in left.keys() - outside if name.rpartition(".")[2] not in computed]:
        raise ValueError(f"The model has no place for {min(unused)} of {source}.")
    return sources


def _take(left: dict[str, Tiled], name: str, shape: torch.Size, policy: Policy | None) -> Tiled | None:
    """Takes all of a parameter's pieces out of `left`, and joins them. None if it has none."""
    stored_as = policy.moe.stored_as if policy is not None and policy.moe is not None else {}
    parts = re.fullmatch(r"(?P<layer>.*?\.\d+\.)(?P<within>.*)", name)
    keys = [name]
    if name not in left and parts is not None and parts["within"] in stored_as:
        keys = [parts["layer"] + each for each in stored_as[parts["within"]]]  # with `{}` for an expert's id
    if "{}" not in keys[0]:
        return take_tensor(left, keys[0], shape) if keys[0] in left else None
    experts = [[key.format(expert) for key in keys] for expert in range(shape[0])]
    if not any(key in left for expert in experts for key in expert):
        return None
    piece = (shape[1] // len(keys), *shape[2:])
    pieces = ([take_tensor(left, key, piece).reshape(1, *piece) for key in expert] for expert in experts)
    return cat([cat(each, axis=1) for each in pieces])
