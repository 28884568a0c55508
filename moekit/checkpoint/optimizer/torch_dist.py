"""Optimizer state in `torch_dist`: under the weights' own keys, or as each data-parallel group's flat buffers."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from moekit.checkpoint.model.names import some
from moekit.checkpoint.model.tiled import Tiled, cat
from moekit.checkpoint.model.view import MASTER, Checkpoint, Hints, Optimizer
from moekit.checkpoint.optimizer import buffers
from moekit.checkpoint.optimizer.groups import Arrangement, describe, inner, parameters
from moekit.checkpoint.optimizer.tensors import Pieces
from moekit.io.messages import RunError

_KIND = "param_state_sharding_type"
_NAMED = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.*)")
_GROUP = re.compile(r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.(.*)")


class Saved(NamedTuple):
    common: Any  # the `optimizer` entry of the common state
    tensors: dict[str, Tiled]
    objects: dict[str, Callable[[], Any]]
    by_name: Callable[[dict[str, Tiled]], dict[str, Tiled]]  # from the weights' keys to their names


def read(checkpoint: Checkpoint, saved: Saved, hints: Hints) -> Optimizer:
    chain = [saved.common[index] for index in sorted(saved.common)] if 0 in saved.common else [saved.common]
    kind = chain[0].get(_KIND)
    if kind in ("dp_reshardable", "dp_zero_gather_scatter"):
        return _read_flat(checkpoint, saved, hints)
    if kind not in (None, "fully_reshardable"):
        raise RunError(f"It is sharded as {kind}, which is not read.")
    optimizer = describe([{key: value for key, value in each.items() if key != _KIND} for each in chain], checkpoint)
    if optimizer.kind != "plain":
        optimizer = replace(optimizer, kind="distributed" if kind else "mixed-precision")
    states: dict[str, dict[str, Tiled]] = defaultdict(dict)
    for key, tensor in saved.tensors.items():
        if not (match := _NAMED.fullmatch(key)):
            raise RunError(f"It has {key}, which is named for no weight.")
        states[MASTER if match[1] in ("param", "fp32_param") else match[1]][match[2]] = tensor
    tensors = {state: saved.by_name(each) for state, each in states.items()}
    pieces = Pieces(checkpoint)
    for state, own in tensors.items():
        for name, tensor in own.items():
            if name not in checkpoint.weights or tensor.shape != checkpoint.weights[name].shape:
                raise RunError(f"Its {state} of {name} is {list(tensor.shape)}, and there is no such weight.")
    for entry in chain:
        if (step := inner(entry).get("state", {}).get("common_step")) is not None:
            pieces.add_step(step)
    return replace(optimizer, tensors=tensors, step=pieces.step)


def write(checkpoint: Checkpoint, metadata: Mapping[str, Any]) -> tuple[Any, dict[str, dict[str, Tiled]], dict]:
    """The common state's entry, the tensors by the prefix of their keys, and what `content_metadata` must say."""
    optimizer = checkpoint.optimizer
    assert optimizer is not None
    arrangement = Arrangement(checkpoint, optimizer.groups)
    if not arrangement.knows_experts:
        raise RunError("Its parameter groups are of a Megatron older than any that reads torch_dist.")
    is_distributed = optimizer.kind == "distributed"
    chain = []
    tensors: dict[str, dict[str, Tiled]] = {}
    for index, is_expert in enumerate(arrangement.optimizers):
        entry: dict = {
            "param_groups": [arrangement.settings(role, is_expert) for role in arrangement.all_roles(is_expert)]
        }
        if optimizer.step is not None:
            entry["state"] = {"common_step": optimizer.step}
        if optimizer.kind != "plain":
            entry = {"optimizer": entry, **optimizer.extras} | ({_KIND: "fully_reshardable"} if is_distributed else {})
        chain.append(entry)
        is_prefixed = len(arrangement.optimizers) > 1 and not metadata.get("chained_optim_avoid_prefix")
        for state, own in optimizer.tensors.items():
            spelt = state if state != MASTER else "param" if is_distributed else "fp32_param"
            prefix = f"chained_{index}." * is_prefixed + f"optimizer.state.{spelt}."
            mine = {name: each for name, each in own.items() if arrangement.is_expert[name] is is_expert}
            tensors[prefix] = tensors.get(prefix, {}) | mine
    sharding = {"distrib_optim_sharding_type": "fully_reshardable"} if is_distributed else {}
    return dict(enumerate(chain)) if len(chain) > 1 else chain[0], tensors, sharding


def _read_flat(checkpoint: Checkpoint, saved: Saved, hints: Hints) -> Optimizer:
    groups: dict[tuple[int, int], dict[str, Any]] = defaultdict(dict)  # by optimizer and data-parallel group
    for key, value in (saved.tensors | saved.objects).items():
        if match := _GROUP.fullmatch(key):
            groups[int(match[1] or 0), int(match[2])][match[3].partition("/shard_")[0]] = value
        elif key in saved.tensors:
            raise RunError(f"It has {key}, which is of no data-parallel group.")
    entries = [
        {key: own[key]() for key in ("optimizer", "grad_scaler") if key in own} for _, own in sorted(groups.items())
    ]
    optimizer = describe(entries, checkpoint)
    arrangement = Arrangement(checkpoint, optimizer.groups)
    pieces = Pieces(checkpoint)
    layout = checkpoint.layout
    leaders = {
        (index, number): rank
        for index, is_expert in enumerate(arrangement.optimizers)
        for number, rank in enumerate(rank for stage in range(layout.pp) for rank in layout.leaders(stage, is_expert))
    }
    if groups.keys() != leaders.keys():
        raise RunError(f"It was not saved with {layout}. Give the real sizes with --arg.")
    for (index, number), rank in leaders.items():
        own = groups[index, number]
        for part in (part for part in arrangement.parts(rank) if part.is_expert == arrangement.optimizers[index]):
            if "param_state" in own:
                buffers.take_all(pieces, rank, part, own["param_state"]())
                continue
            flats = _coalesced(own)
            expected = list(buffers.buffers_of(checkpoint, rank, part))
            if len(flats) != len(expected):
                raise RunError(f"A rank has {len(flats)} buffers, where {len(expected)} were expected.")
            for position, buffer in enumerate(expected):
                buffers.take(pieces, buffer, flats[position])
    tensors = pieces.join(hints)
    if stateless := set(parameters(checkpoint)) - tensors.get(MASTER, {}).keys():
        raise RunError(f"It has nothing for {some(stateless)}.")
    return replace(optimizer, tensors=tensors)


def _coalesced(entries: Mapping[str, Any]) -> dict[int, dict[str, Tiled]]:
    """Each buffer's states, with their buckets joined."""
    buckets: dict[int, dict[str, dict[int, Tiled]]] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in entries.items():
        if match := re.fullmatch(r"gbuf_idx_(\d+)\.dtype_.*\.bucket_idx_(\d+)\.(\w+)", key):
            buckets[int(match[1])][match[3]][int(match[2])] = tensor
    return {
        buffer: {state: cat([own[bucket] for bucket in sorted(own)]) for state, own in states.items()}
        for buffer, states in buckets.items()
    }
