"""Optimizer state in the per-rank format: numbered by parameter, or in the flat buffers of distrib_optim.pt."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from moekit.checkpoint.model.layout import Layout, Rank
from moekit.checkpoint.model.names import place_in_gpt
from moekit.checkpoint.model.placement import held_weights
from moekit.checkpoint.model.tiled import Tiled
from moekit.checkpoint.model.view import MASTER, Checkpoint, Hints, Optimizer
from moekit.checkpoint.optimizer import buffers
from moekit.checkpoint.optimizer.groups import MASTERS, Arrangement, Part, describe, inner, parameters, roles_of
from moekit.checkpoint.optimizer.tensors import Pieces
from moekit.io.messages import RunError


def read(
    checkpoint: Checkpoint,
    saved: Mapping[Rank, Any],
    read_buffers: Callable[[Rank], Any],
    order: Mapping[Rank, list[str]],
    hints: Hints,
) -> Optimizer:
    """`saved` is each file's `optimizer` entry, and `order` the names of its weights."""
    chains = {rank: entry if isinstance(entry, list) else [entry] for rank, entry in saved.items()}
    read_buffers = cache(read_buffers)
    optimizer = describe([entry for chain in chains.values() for entry in chain], checkpoint)
    arrangement = Arrangement(checkpoint, optimizer.groups)
    pieces = Pieces(checkpoint)
    leaders = _leaders(checkpoint.layout)
    for rank, chain in chains.items():
        where = checkpoint.layout.folder(rank)
        parts = arrangement.parts(rank)
        if [name for chunk in held_weights(checkpoint, rank) for held in chunk for name in held.names] != order[rank]:
            raise RunError(f"The order of the weights in {where} is not one that is understood.")
        found = [roles_of(inner(entry)["param_groups"], checkpoint.args) for entry in chain]
        if found != [list(part.groups) for part in parts]:
            raise RunError(f"The optimizers and groups in {where} are not those that Megatron makes for the model.")
        for index, (part, entry) in enumerate(zip(parts, chain, strict=True)):
            if optimizer.kind != "distributed":
                _take_numbered(pieces, part, entry, where)
            elif rank in leaders[part.is_expert]:
                own = read_buffers(rank)[index] if len(parts) > 1 else read_buffers(rank)
                form = buffers.take_all(pieces, rank, part, own)
                optimizer = replace(optimizer, **form | {"buffer_keys": optimizer.buffer_keys | form["buffer_keys"]})
    return replace(optimizer, tensors=pieces.join(hints), step=pieces.step)


def writer(checkpoint: Checkpoint) -> Callable[[Rank], tuple[Any, Any]]:
    """Gives a rank's `optimizer` entry, and what its distrib_optim.pt holds or None."""
    optimizer = checkpoint.optimizer
    assert optimizer is not None
    check_order_is_known(checkpoint)
    arrangement = Arrangement(checkpoint, optimizer.groups)
    leaders = _leaders(checkpoint.layout)

    def write(rank: Rank) -> tuple[Any, Any]:
        parts = arrangement.parts(rank)
        entries = []
        flats = []
        for part in parts:
            groups = [arrangement.settings(role, part.is_expert) for role in part.groups]
            if optimizer.kind != "distributed":
                entries.append(_put_numbered(checkpoint, optimizer, part, groups))
                continue
            entries.append({"optimizer": {"param_groups": groups}, **optimizer.extras})
            leads = rank in leaders[part.is_expert]
            flats.append(buffers.put_all(checkpoint, optimizer, rank, part) if leads else None)
        if all(each is None for each in flats):
            return entries if len(parts) > 1 else entries[0], None
        return (entries, flats) if len(parts) > 1 else (entries[0], flats[0])

    return write


def check_order_is_known(checkpoint: Checkpoint) -> None:
    """Only the per-rank format shows the order of a model's parameters. For others it must be a GPTModel's."""
    for name in parameters(checkpoint):
        if checkpoint.traits[name].dist_name and place_in_gpt(checkpoint.traits[name].spelling) is None:
            raise RunError(f"It goes by the order of the parameters, and the place of {name} is not known.")


def _leaders(layout: Layout) -> dict[bool, set[Rank]]:
    """Of all stages, by whether they lead the experts' optimizer."""
    return {
        experts: {rank for stage in range(layout.pp) for rank in layout.leaders(stage, experts)}
        for experts in (False, True)
    }


def _take_numbered(pieces: Pieces, part: Part, entry: dict, where: str) -> None:
    state = dict(inner(entry)["state"])
    for index, (members, group) in enumerate(zip(part.groups.values(), inner(entry)["param_groups"], strict=True)):
        if len(group["params"]) != len(members):
            raise RunError(
                f"Group {index} in {where} has {len(group['params'])} parameters, and the model has {len(members)} "
                "tensors for it. Some may be frozen, or be buffers."
            )
        for held, number in zip(members, group["params"], strict=True):
            for key, value in state.pop(number, {}).items():
                if key == "step":
                    pieces.add_step(value)
                else:
                    pieces.add(key, held, value)
        if inner(entry) is not entry:
            halves = [held for held in members if pieces.weight(held).dtype.itemsize < 4]
            if len(halves) != len(entry[MASTERS][index]):
                raise RunError(f"Group {index} in {where} has not one master weight for each 16-bit weight.")
            for held, master in zip(halves, entry[MASTERS][index], strict=True):
                pieces.add(MASTER, held, master)
    if state:
        raise RunError(f"{where} has state for a parameter {next(iter(state))}, which is in no group.")


def _put_numbered(checkpoint: Checkpoint, optimizer: Optimizer, part: Part, groups: list[dict]) -> dict:
    state: dict[int, dict] = {}
    masters = []
    count = 0
    for members, group in zip(part.groups.values(), groups, strict=True):
        group["params"] = list(range(count, count + len(members)))
        count += len(members)
        masters.append(list[Tiled]())
        for held, number in zip(members, group["params"], strict=True):
            tensors = optimizer.tensors.items()
            own = {key: held.cut_from(each, checkpoint) for key, each in tensors if held.name in each}
            if MASTER in own:
                masters[-1].append(own.pop(MASTER))
            if own:
                state[number] = own if optimizer.step is None else {"step": optimizer.step, **own}
    torchs = {"state": state, "param_groups": groups}
    return torchs if optimizer.kind == "plain" else {"optimizer": torchs, **optimizer.extras, MASTERS: masters}
