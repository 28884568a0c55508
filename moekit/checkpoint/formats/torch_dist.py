"""Megatron's `torch_dist` format: whole tensors, in which a first axis may run over layers and a next over experts.

Optimizer state lies under the weights' own keys, or in each data-parallel group's flat buffers.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from moekit.checkpoint import optimizer as optim
from moekit.checkpoint.files import dcp
from moekit.checkpoint.files.archive import archive_output, read_archive
from moekit.checkpoint.files.folders import side_files
from moekit.checkpoint.model import names
from moekit.checkpoint.model.assembly import HEAD_STATE, ExtraStates, empty_extra_states, gpt_traits
from moekit.checkpoint.model.tiled import Shape, Tiled, cat
from moekit.checkpoint.model.view import MASTER, Checkpoint, Hints, Optimizer, Output, Rank
from moekit.checkpoint.settings import arguments
from moekit.checkpoint.settings.meaning import hybrid_pattern
from moekit.checkpoint.settings.run_config import read_run_config
from moekit.io.messages import RunError

COMMON_FILE = "common.pt"
BACKEND_FILE = "metadata.json"
_OWN_FILES = (dcp.INDEX, COMMON_FILE, BACKEND_FILE)
_COMMON_KEY = "common_state/shard_0_1"
METADATA = "content_metadata"
_AXES = (re.compile(r"^(?:de|en)coder\.layers\.(?!\d)"), re.compile(r"\.experts\.experts\.(?!\d)"))
_OF_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_SHARDING = "param_state_sharding_type"
_NAMED_STATE = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.*)")
_OF_DP_GROUP = re.compile(r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.(.*)")
_LOST_LAYOUT = (
    "run_config.yaml does not say where its pipeline's layers were, so the stages are taken to be as even as can be. "
    f"The weights do not depend on that. Give the run's own, such as --arg {arguments.LAYOUT}='Ett|tmL'."
)

T = TypeVar("T")
Tensors = dict[str, Tiled]


def read(folder: Path, iteration: int | None, hints: Hints, weights_only: bool) -> Checkpoint:
    tensors, objects, notes = dcp.read(folder, hints.allow_classes)
    common = take_common(folder, objects, hints.allow_classes)
    run_config = read_run_config(folder)
    args = arguments.saved_args(common, run_config, hints)
    if arguments.OWN_KEY in common:
        args = arguments.with_lost_lists(args, folder)
    stored = {key: each for key, each in tensors.items() if not _OF_OPTIMIZER.match(key)}
    weights, keys = unstacked(stored)

    extra_states = ExtraStates()
    rng = dict[Rank, Any]()
    for key, load in objects.items():
        stem, _, shard = key.partition("/shard_")
        index = tuple(map(int, re.findall(r"\d+", shard.partition("_")[0])))
        if stem.endswith(names.EXTRA_STATE):
            name = name_at(stem, index)
            extra_states[name] = {Rank(): load()}
            keys[name] = _key_of_all(stem)
        elif stem == "rng_state" and len(index) >= 2:
            rng |= {} if any(index[2:]) else {Rank(index[1], index[0]): {stem: load()}}
        elif not _OF_OPTIMIZER.match(key) and not stem.startswith("rerun_state_machine"):
            raise RunError(f"{folder} holds {key}, which belongs to one rank and is not understood.")
    is_fused = any(".pre_mlp_layernorm." in key for key in stored) and any(".layer_norm_" in key for key in stored)
    style = {"transformer_impl": "transformer_engine" if is_fused else "local"} | args
    weights, traits, extra_states = gpt_traits(weights, extra_states, style, hints)
    layers = args.get("num_layers") or len({names.layer_of(name) for name in weights} - {None})
    if stand_in := arguments.stand_in_layout(args, run_config, layers):
        args[arguments.LAYOUT] = stand_in
        notes.append(_LOST_LAYOUT)
    if not args.get(arguments.TP):
        notes.append("The saved arguments lack the layout. Sizes that --arg does not give are taken to be 1.")
    has_no_head = names.EMBEDDING in weights and names.OUTPUT not in weights
    checkpoint = Checkpoint(
        folder,
        "torch_dist",
        arguments.saved_layout(args, layers, any(map(names.of_experts, weights))),
        args,
        weights,
        {name: each._replace(dist_name=keys.get(name)) for name, each in traits.items()},
        is_tied=has_no_head and not args.get("untie_embeddings_and_output_weights"),
        iteration=iteration,
        extra_states=extra_states,
        rng=rng,
        common={key: value for key, value in common.items() if key != "optimizer"},
        run_config=run_config,
        side_files=side_files(folder, lambda name: dcp.is_data_file(name) or name in _OWN_FILES),
        notes=tuple(notes),
    )
    states = {key: each for key, each in tensors.items() if key not in stored}
    if weights_only or (not states and common.get("optimizer") is None):
        return checkpoint
    saved = dcp.Contents(states, objects, [])
    whole = optim.with_optimizer(checkpoint, lambda: _read_optimizer(checkpoint, common.get("optimizer"), saved, hints))
    if stand_in and whole.optimizer_problem:  # flat buffers are laid out by stage
        return replace(whole, optimizer_problem=f"{whole.optimizer_problem} {_LOST_LAYOUT}")
    return whole


def take_common(folder: Path, objects: dict[str, Callable[[], Any]], allowed: Collection[str]) -> dict[str, Any]:
    """The state that no rank owns. Newer Megatrons keep it among the `objects`, and older ones in a file."""
    common = objects.pop(_COMMON_KEY)() if _COMMON_KEY in objects else read_archive(folder / COMMON_FILE, allowed)
    if not isinstance(common, dict):
        raise RunError(f"{folder} has no dictionary for its common state.")
    return common


def outputs(checkpoint: Checkpoint, max_shard_bytes: int) -> list[Output]:
    tensors, objects, common = entries(checkpoint)
    return [
        *dcp.outputs(tensors, objects, max_shard_bytes),
        archive_output(COMMON_FILE, common),  # 0.21 reads it from here too
        Output.text(BACKEND_FILE, json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1})),
    ]


def entries(checkpoint: Checkpoint) -> tuple[dict[str, dcp.Stacked], dict[str, Any], dict[str, Any]]:
    """The tensors and the objects under Megatron's keys, and the common state."""
    fused = any(".layer_norm_" in each.spelling for each in checkpoint.traits.values())
    extra_states = empty_extra_states(checkpoint.weights, fused) | {
        name: values
        for name, values in checkpoint.extra_states.items()
        if (name != HEAD_STATE or hybrid_pattern(checkpoint.args))
        and (names.expert_of(name) is not None or not names.of_experts(name))
    }
    by_layer = _is_by_layer(checkpoint)
    is_latent = names.has_latent_attention(checkpoint.weights)
    keys = {name: _key(checkpoint, name, by_layer, fused, is_latent) for name in (*checkpoint.weights, *extra_states)}

    common = arguments.common_entries(checkpoint)
    is_new = checkpoint.common.get(METADATA) is None and not any(each.dist_name for each in checkpoint.traits.values())
    metadata = {"chained_optim_avoid_prefix": True} if is_new else dict(common.get(METADATA) or {})
    metadata |= {"singleton_local_shards": False} | ({"non_homogeneous_layers": True} if by_layer else {})
    tensors = _stacked(checkpoint.weights, keys)
    if checkpoint.optimizer:
        may_prefix = not metadata.get("chained_optim_avoid_prefix")
        common["optimizer"], states = _write_optimizer(checkpoint, checkpoint.optimizer, may_prefix)
        if checkpoint.optimizer.kind == "distributed":
            metadata["distrib_optim_sharding_type"] = "fully_reshardable"
        for prefix, own in states.items():
            tensors |= {prefix + key: each for key, each in _stacked(own, keys).items()}
    objects = {}
    for key, (counts, values) in _stacked(extra_states, keys).items():
        for index, value in values.items():
            shard = (".".join(map(str, each)) for each in ((index or (0,)), (counts or (1,))))
            objects[f"{key}/shard_{'_'.join(shard)}"] = next(iter(value.values()))
    return {key: dcp.Stacked(*each) for key, each in tensors.items()}, objects, common | {METADATA: metadata}


def unstacked(stored: Mapping[str, Tiled]) -> tuple[dict[str, Tiled], dict[str, str]]:
    """Each layer's and expert's tensors by name, and the key under which each will be written."""

    def parts(tensor: Tiled, axes: int) -> Iterator[tuple[Shape, Tiled]]:
        if not axes:
            yield (), tensor
            return
        for position, part in enumerate(tensor.unbind()):
            yield from (((position, *index), each) for index, each in parts(part, axes - 1))

    tensors = {}
    keys = {}
    for key, tensor in stored.items():
        if key.endswith("_v") and f"{key[:-2]}_w" in stored:  # with singleton_local_shards, gate and up are apart
            continue
        if key.endswith("_w") and f"{key[:-2]}_v" in stored:
            key = key[:-2]
            tensor = cat([tensor, stored[f"{key}_v"]])
        axes = sum(bool(axis.search(key)) for axis in _AXES)
        if len(tensor.shape) < axes:
            raise RunError(f"{key} is {list(tensor.shape)}, with no axis for its layers or experts.")
        for index, part in parts(tensor, axes):
            name = name_at(key, index)
            tensors[name] = part
            keys[name] = _key_of_all(key)
    return tensors, keys


def _stacked(values: Mapping[str, T], keys: Mapping[str, str]) -> dict[str, tuple[Shape, dict[Shape, T]]]:
    """The opposite of `unstacked`: for each key, the sizes of its leading axes and what lies along them."""
    found: dict[str, dict[Shape, T]] = defaultdict(dict)
    for name, value in values.items():
        ids = zip(_AXES, (names.layer_of(name), names.expert_of(name)), strict=True)
        found[keys[name]][tuple(each or 0 for axis, each in ids if axis.search(keys[name]))] = value
    return {key: (tuple(max(ids) + 1 for ids in zip(*own, strict=True)), own) for key, own in found.items()}


def name_at(key: str, index: Shape) -> str:
    """The name of what lies at `index` along the key's axes for layers and experts."""
    positions = iter(index)
    for axis in _AXES:
        key = axis.sub(lambda match: f"{match[0]}{next(positions, 0)}.", key, count=1)
    return names.name_of(key.replace(".experts.experts.", ".experts."))


def _key_of_all(key: str) -> str:
    """The key that holds all of a layer's experts."""
    return re.sub(r"\.experts\.(experts\.)?\d+\.", ".experts.experts.", key)


def _key(checkpoint: Checkpoint, name: str, by_layer: bool, fused: bool, is_latent: bool) -> str:
    if name in checkpoint.traits and (key := checkpoint.traits[name].dist_name):
        return key
    # The local spec saves its norms as if they were fused, but not with latent attention.
    is_apart = is_latent and name in checkpoint.weights and ".layer_norm_" not in checkpoint.traits[name].spelling
    key = _key_of_all(name if is_apart else names.fuse_norm(name, checkpoint.weights, before_experts=not fused))
    return key if by_layer else re.sub(r"^((?:de|en)coder\.layers\.)\d+\.", r"\1", key)


def _is_by_layer(checkpoint: Checkpoint) -> bool:
    """Whether each layer has keys of its own, as Megatron decides it."""
    if keys := [each.dist_name for each in checkpoint.traits.values() if each.dist_name]:
        return any(names.layer_of(key) is not None for key in keys)
    layers: dict[Any, set] = defaultdict(set)
    for name, weight in checkpoint.weights.items():
        if (layer := names.layer_of(name)) is not None:
            layers[layer].add((names.renumber(name, -layer, 0), weight.shape, weight.dtype))
    patterns = (checkpoint.args.get(name) not in (None, 1) for name in ("moe_layer_freq", "linear_attention_freq"))
    is_hybrid = bool(hybrid_pattern(checkpoint.args))
    return is_hybrid or any(patterns) or any(layer != layers[0] for layer in layers.values())


def _read_optimizer(checkpoint: Checkpoint, common: Any, stored: dcp.Contents, hints: Hints) -> Optimizer:
    """`common` is the `optimizer` entry of the common state."""
    chain = [common[index] for index in sorted(common)] if 0 in common else [common]
    kind = chain[0].get(_SHARDING)
    if kind in ("dp_reshardable", "dp_zero_gather_scatter"):
        return _read_buffers(checkpoint, stored, hints)
    if kind not in (None, "fully_reshardable"):
        raise RunError(f"It is sharded as {kind}, which is not read.")
    settings = [{key: value for key, value in each.items() if key != _SHARDING} for each in chain]
    optimizer = optim.read_settings(settings, checkpoint)
    if optimizer.kind != "plain":
        optimizer = replace(optimizer, kind="distributed" if kind else "mixed-precision")
    states: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in stored.tensors.items():
        if not (match := _NAMED_STATE.fullmatch(key)):
            raise RunError(f"It has {key}, which is named for no weight.")
        states[MASTER if match[1] in ("param", "fp32_param") else match[1]][match[2]] = tensor
    tensors = {state: unstacked(each)[0] for state, each in states.items()}
    for state, own in tensors.items():
        for name, tensor in own.items():
            if name not in checkpoint.weights or tensor.shape != checkpoint.weights[name].shape:
                raise RunError(f"Its {state} of {name} is {list(tensor.shape)}, and there is no such weight.")
    reader = optim.StateReader(checkpoint)
    for entry in chain:
        if (step := optim.torch_state(entry).get("state", {}).get("common_step")) is not None:
            reader.add_step(step)
    return replace(optimizer, tensors=tensors, step=reader.step)


def _write_optimizer(checkpoint: Checkpoint, optimizer: Optimizer, may_prefix: bool) -> tuple[Any, dict[str, Tensors]]:
    """The common state's entry, and the tensors by the prefix of their keys."""
    grouping = optim.ParamGrouping(checkpoint, optimizer.groups)
    if not grouping.knows_experts:
        raise RunError("Its parameter groups are of a Megatron older than any that reads torch_dist.")
    is_distributed = optimizer.kind == "distributed"
    is_prefixed = may_prefix and len(grouping.optimizers) > 1
    chain = []
    tensors: dict[str, Tensors] = {}
    for index, is_expert in enumerate(grouping.optimizers):
        entry: dict = {"param_groups": [grouping.settings(role, is_expert) for role in grouping.all_roles(is_expert)]}
        if optimizer.step is not None:
            entry["state"] = {"common_step": optimizer.step}
        if optimizer.kind != "plain":
            entry = {"optimizer": entry, **optimizer.extras}
        if is_distributed:
            entry[_SHARDING] = "fully_reshardable"
        chain.append(entry)
        for state, own in optimizer.tensors.items():
            spelt = state if state != MASTER else "param" if is_distributed else "fp32_param"
            prefix = f"chained_{index}." * is_prefixed + f"optimizer.state.{spelt}."
            mine = {name: each for name, each in own.items() if grouping.is_expert[name] is is_expert}
            tensors[prefix] = tensors.get(prefix, {}) | mine
    return dict(enumerate(chain)) if len(chain) > 1 else chain[0], tensors


def _read_buffers(checkpoint: Checkpoint, stored: dcp.Contents, hints: Hints) -> Optimizer:
    groups: dict[tuple[int, int], dict[str, Any]] = defaultdict(dict)  # by optimizer and data-parallel group
    for key, value in (stored.tensors | stored.objects).items():
        if match := _OF_DP_GROUP.fullmatch(key):
            groups[int(match[1] or 0), int(match[2])][match[3].partition("/shard_")[0]] = value
        elif key in stored.tensors:
            raise RunError(f"It has {key}, which is of no data-parallel group.")
    entries = [
        {key: own[key]() for key in ("optimizer", "grad_scaler") if key in own} for _, own in sorted(groups.items())
    ]
    optimizer = optim.read_settings(entries, checkpoint)
    grouping = optim.ParamGrouping(checkpoint, optimizer.groups)
    reader = optim.StateReader(checkpoint)
    leaders = {
        (index, number): rank
        for index, is_expert in enumerate(grouping.optimizers)
        for number, rank in enumerate(checkpoint.layout.leaders(is_expert))
    }
    if groups.keys() != leaders.keys():
        raise RunError(f"It was not saved with {checkpoint.layout}. Give the real sizes with --arg.")
    for (index, number), rank in leaders.items():
        own = groups[index, number]
        for part in (part for part in grouping.optimizers_of(rank) if part.is_expert == grouping.optimizers[index]):
            reader.add_buffers(rank, part, own["param_state"]() if "param_state" in own else _coalesced(own))
    tensors = reader.join(hints)
    if stateless := set(optim.parameters(checkpoint)) - tensors.get(MASTER, {}).keys():
        raise RunError(f"It has nothing for {names.some(stateless)}.")
    return replace(optimizer, tensors=tensors)


def _coalesced(entries: Mapping[str, Any]) -> dict:
    """As distrib_optim.pt has them: by buffer, dtype and state, with the buckets joined."""
    buckets: dict[tuple[int, str, str], dict[int, Tiled]] = defaultdict(dict)
    for key, tensor in entries.items():
        if match := re.fullmatch(r"gbuf_idx_(\d+)\.dtype_(.*)\.bucket_idx_(\d+)\.(\w+)", key):
            buckets[int(match[1]), match[2], match[4]][int(match[3])] = tensor
    saved: dict = {optim.COALESCED: True}
    for (buffer, dtype, state), own in buckets.items():
        saved.setdefault(buffer, {}).setdefault(dtype, {})[state] = cat([own[bucket] for bucket in sorted(own)])
    return saved
