"""Megatron's `torch` format: a folder for each model-parallel rank, with that rank's state dict in it.

Optimizer state is numbered by parameter in that dict, or lies in the flat buffers of distrib_optim.pt.
"""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from moekit.checkpoint import optimizer as optim
from moekit.checkpoint.files.archive import archive_output, read_archive
from moekit.checkpoint.files.folders import side_files
from moekit.checkpoint.files.pickles import equal_trees
from moekit.checkpoint.model import names
from moekit.checkpoint.model.assembly import ExtraStates, find_splits
from moekit.checkpoint.model.placement import Gathered, held_extra_states, held_weights, single_grouped, usual_home
from moekit.checkpoint.model.splits import Split, Unknown
from moekit.checkpoint.model.tiled import Tiled, same, tensors_in
from moekit.checkpoint.model.view import MASTER, Checkpoint, Hints, Home, Layout, Optimizer, Output, Rank, Traits
from moekit.checkpoint.settings import arguments
from moekit.checkpoint.settings.run_config import read_run_config
from moekit.distributed.placement import ExpertPlacement
from moekit.io.messages import RunError

MODEL_FILE = "model_optim_rng.pt"
OPTIMIZER_FILE = "distrib_optim.pt"
_MODEL_KEY = re.compile(r"model\d*")
_SINGLE_GROUPED = re.compile(r"\.experts\.linear_fc\d\.(weight|bias)$")
_OLD_RNG_KEYS = ("random_rng_state", "np_rng_state", "torch_rng_state", "cuda_rng_state", "rng_tracker_states")


class _Entry(NamedTuple):
    rank: Rank
    chunk: int
    spelling: str  # with global ids
    value: Any


def read(folder: Path, iteration: int | None, hints: Hints, weights_only: bool) -> Checkpoint:
    present = sorted(path.name for path in folder.glob("mp_rank_*"))
    load = cache(lambda name: _load(folder / name, hints))
    first = load(present[0])
    run_config = read_run_config(folder)
    args = arguments.saved_args(first, run_config, hints)
    grid, notes = _grid(folder, present, args, first)
    files = {rank: load(grid.folder(rank)) for rank in grid.ranks() if (folder / grid.folder(rank)).exists()}
    layout, entries = _entries(folder, grid, files, single_grouped(args))
    is_tied, entries = _without_head(entries, args)

    traits = _traits(entries, layout, first.get("checkpoint_version", 0), args, hints)
    gathered = Gathered()
    extra_states = ExtraStates()
    order: dict[Rank, list[str]] = defaultdict(list)
    for rank, _, spelling, value in entries:
        name = names.name_of(spelling)
        if _is_extra_state(spelling):
            extra_states.setdefault(name, {})[rank._replace(pp=0)] = value
        else:
            gathered.add(name, layout.shard(name, rank)[0], value)
            order[rank].append(name)
    others = side_files(folder, _is_own)
    if left := [name for name in others if name.startswith("mp_rank_")]:
        notes.append(f"Not copied, as they belong to ranks of the source: {names.some(left)}.")
    checkpoint = Checkpoint(
        *(folder, "torch", layout, args, gathered.join(traits, layout, compare_copies=False), traits, is_tied),
        iteration=iteration,
        extra_states=extra_states,
        rng={rank: state for rank, file in files.items() if (state := _rng_state(file))},
        common=_common(files),
        run_config=run_config,
        side_files={name: path for name, path in others.items() if name not in left},
        notes=tuple(notes),
    )
    if not weights_only and any(file.get("optimizer") is not None for file in files.values()):
        checkpoint = optim.with_optimizer(checkpoint, lambda: _read_optimizer(checkpoint, files, order, hints))
    return replace(checkpoint, weights=gathered.join(traits, layout, compare_copies=not hints.ignore_copies))


def outputs(checkpoint: Checkpoint) -> list[Output]:
    layout = checkpoint.layout
    common = arguments.common_entries(checkpoint)
    _check_grid(layout)
    optimizers = _write_optimizer(checkpoint, checkpoint.optimizer) if checkpoint.optimizer else {}
    files = []
    for rank in layout.ranks():
        models = list(_models(checkpoint, rank))
        keys = ["model"] if len(models) == 1 else [f"model{index}" for index in range(len(models))]
        state = common | dict(zip(keys, models, strict=True)) | checkpoint.rng.get(rank, {})
        buffers = None
        if optimizers:
            state["optimizer"], buffers = optimizers[rank]
        files.append(archive_output(f"{layout.folder(rank)}/{MODEL_FILE}", state))
        if buffers is not None:
            files.append(archive_output(f"{layout.folder(rank)}/{OPTIMIZER_FILE}", buffers))
    return files


def _models(checkpoint: Checkpoint, rank: Rank) -> Iterator[dict]:
    layout = checkpoint.layout
    for chunk, weights in zip(layout.chunks(rank.pp), held_weights(checkpoint, rank), strict=True):
        flat: dict[str, Any] = {held.key: held.cut_from(checkpoint.weights, checkpoint) for held in weights}
        for held in held_extra_states(checkpoint, rank, chunk):
            values = checkpoint.extra_states[held.name]
            flat.setdefault(held.key, values.get(rank._replace(pp=0), next(iter(values.values()))))
        model: dict = OrderedDict()
        for key, value in flat.items():
            *levels, last = key.split("/")
            place = model
            for level in levels:
                place = place.setdefault(level, OrderedDict())
            place[last] = value
        yield model


def _load(rank_folder: Path, hints: Hints) -> dict:
    state = read_archive(rank_folder / MODEL_FILE, hints.allow_classes)
    if not isinstance(state, dict) or not _chunks(state):
        raise RunError(f"{rank_folder / MODEL_FILE} has no model in it.")
    return state


def _chunks(state: dict) -> list[dict[str, Any]]:
    """Each virtual stage's entries, flat."""

    def flat(tree: dict, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in tree.items():
            if isinstance(value, dict) and not _is_extra_state(str(key)):
                yield from flat(value, f"{prefix}{key}/")
            elif value is not None or _is_extra_state(str(key)):
                yield f"{prefix}{key}", value

    keys = [key for key, value in state.items() if _MODEL_KEY.fullmatch(str(key)) and isinstance(value, dict)]
    return [dict(flat(state[key], "")) for key in sorted(keys, key=lambda key: (len(key), key))]


def _by_expert(chunk: dict[str, Any], grouped: list[str]) -> dict[str, Any]:
    """With each single grouped weight or bias as its experts' own."""
    entries = {}
    for key, value in chunk.items():
        match = _SINGLE_GROUPED.search(key)
        if not match or match[1] not in grouped or not isinstance(value, Tiled):
            entries[key] = value
            continue
        if len(value.shape) != (3 if match[1] == "weight" else 2):
            raise RunError(
                f"{key} is {list(value.shape)}, but a single grouped {match[1]} has an axis for its experts."
            )
        entries |= {f"{key}{expert}": own for expert, own in enumerate(value.unbind())}
    return entries


def _grid(folder: Path, present: list[str], args: dict[str, Any], first: dict) -> tuple[Layout, list[str]]:
    """The layout, but for its layers, and notes. All of its files must be there, and no others."""
    if odd := [name for name in present if not re.fullmatch(r"mp_rank_\d{2,5}(_\d{3,5}){0,2}", name, re.ASCII)]:
        raise RunError(f"{folder / odd[0]} is not named as a rank's folder is. Move it away.")
    seen = [max(ids) + 1 for ids in zip(*(map(int, name.split("_")[2:]) for name in present), strict=False)]
    if len(seen) == 2:  # mp_rank_00_001 is a second stage, unless the arguments say no or the first has the model's end
        has_end = any(usual_home(names.name_of(key)) == "last" for key in _chunks(first)[-1])
        is_one_stage = args[arguments.PP] == 1 if args.get(arguments.PP) else has_end
        seen.insert(1 if is_one_stage else 2, 1)
    kinds = (arguments.TP, arguments.PP, arguments.EP)
    tp, pp, ep = (args.get(kind) or size for kind, size in zip(kinds, [*seen, 1, 1], strict=False))
    virtual = len(_chunks(first))
    grid = Layout((0,) * pp * virtual, tp, ep, args.get(arguments.ETP) or tp, virtual)
    _check_grid(grid)
    described = f"TP {tp}, PP {pp} and EP {ep}"
    needed = grid.leaders(experts=False) + grid.leaders(experts=True)
    if missing := set(map(grid.folder, needed)) - set(present):
        raise RunError(
            f"{folder} lacks {names.some(missing)}, of {described}. If that is wrong, correct it with --arg."
        )
    if surplus := set(present) - set(map(grid.folder, grid.ranks())):
        raise RunError(f"{folder} has {names.some(surplus)}, which {described} do not. Correct those with --arg.")
    is_saved = args.get(arguments.TP) and args.get(arguments.PP)
    return grid, [] if is_saved else [f"The saved arguments lack the layout, so the folders decide: {described}."]


def _check_grid(layout: Layout) -> None:
    if layout.tp % layout.etp:
        raise RunError(
            f"The torch format names its files by TP rank, so expert TP {layout.etp} must divide TP {layout.tp}. "
            "torch_dist has no such limit."
        )


def _entries(folder: Path, grid: Layout, files: dict[Rank, dict], grouped: list[str]) -> tuple[Layout, list[_Entry]]:
    """Each stage numbers its layers from 0, and each rank its experts."""
    models = {rank: [_by_expert(chunk, grouped) for chunk in _chunks(file)] for rank, file in files.items()}
    if odd := [rank for rank, chunks in models.items() if len(chunks) != grid.virtual_stages]:
        raise RunError(f"{folder / grid.folder(odd[0])} has not the {grid.virtual_stages} virtual stages of the first.")
    experts = (names.expert_of(key) for chunks in models.values() for chunk in chunks for key in chunk)
    per_rank = max((expert + 1 for expert in experts if expert is not None), default=0)
    stages: list[int] = []
    entries = []
    for chunk in range(len(grid.stage_layers)):
        own = {rank: chunks[chunk // grid.pp] for rank, chunks in models.items() if rank.pp == chunk % grid.pp}
        keys = {key for model in own.values() for key in model if not _is_extra_state(key)}
        for rank, model in own.items():
            if missing := keys - model.keys():
                raise RunError(f"{folder / grid.folder(rank)} lacks {names.some(missing)}, which other ranks have.")
            if odd_keys := [key for key in keys if not isinstance(model[key], Tiled)]:
                raise RunError(f"{folder / grid.folder(rank)} has {names.some(odd_keys)}, which is no tensor.")
            own_experts = ExpertPlacement(per_rank * grid.ep, rank.ep, grid.ep).local_experts
            shifts = sum(stages), own_experts.start
            entries += [_Entry(rank, chunk, names.renumber(key, *shifts), value) for key, value in model.items()]
        stages.append(max((layer + 1 for layer in map(names.layer_of, keys) if layer is not None), default=0))
    if len({entry.spelling.partition("layers.")[0] for entry in entries if names.layer_of(entry.spelling) == 0}) > 1:
        raise RunError(f"{folder} has an encoder and a decoder, but only models with one stack of layers are read.")
    return replace(grid, stage_layers=tuple(stages)), entries


def _without_head(entries: list[_Entry], args: dict[str, Any]) -> tuple[bool, list[_Entry]]:
    """Whether the head is tied. If so, the last stage's copy counts as one of the embedding."""
    embeddings = [entry for entry in entries if names.name_of(entry.spelling) == names.EMBEDDING]
    heads = [entry for entry in entries if names.name_of(entry.spelling) == names.OUTPUT]
    untied = args.get("untie_embeddings_and_output_weights")
    if not embeddings or not heads:
        return bool(embeddings) and not untied, entries
    if untied is None and heads[0].spelling != names.NESTED_HEAD:
        untied = heads[0].rank.pp == 0 or not same(embeddings[0].value, heads[0].value)
    if untied:
        return False, entries
    head = heads[0].spelling
    spelling = embeddings[0].spelling
    return True, [entry._replace(spelling=spelling) if entry.spelling == head else entry for entry in entries]


def _traits(
    entries: list[_Entry], layout: Layout, version: float, args: dict[str, Any], hints: Hints
) -> dict[str, Traits]:
    chunks: dict[str, set[int]] = defaultdict(set)
    for entry in entries:
        chunks[entry.spelling].add(entry.chunk)
    spellings = {names.name_of(spelling): spelling for spelling in names.experts_in_order(chunks)}
    if clashing := chunks.keys() - spellings.values():
        raise RunError(f"The checkpoint has {names.some(clashing)} twice, under different keys.")
    shapes = {names.name_of(each.spelling): each.value.shape for each in entries if not _is_extra_state(each.spelling)}
    splits = find_splits(spellings, shapes, args, hints)
    last = len(layout.stage_layers) - 1
    traits = {}
    homes: dict[Home, set[int]] = {"first": {0}, "last": {last}, "every": set(range(last + 1))}
    for name, spelling in spellings.items():
        split = splits.get(name) or Unknown(layout.shard(name, Rank())[1])
        if version == 0 and ".query_key_value." in spelling and split == Split(0):
            split = Split(0, 3)  # each shard had all its queries, then its keys, then its values
        home = usual_home(name)
        if names.layer_of(name) is None and last:
            home = home or next((each for each in homes if homes[each] == chunks[spelling]), None)
            if home is None or not homes[home] <= chunks[spelling]:
                raise RunError(f"{name} is on stage {min(chunks[spelling])}, where it is not expected.")
        traits[name] = Traits(spelling, split, home)
    return traits


def _common(files: dict[Rank, dict]) -> dict[str, Any]:
    common: dict[str, Any] = {}
    for file in files.values():
        for key, value in file.items():
            if key not in ("optimizer", "rng_state", *_OLD_RNG_KEYS) and not _MODEL_KEY.fullmatch(str(key)):
                kept = common.setdefault(key, value)
                must_agree = key in ("iteration", "opt_param_scheduler") or any(tensors_in(value))
                if must_agree and kept is not value and not equal_trees(kept, value):
                    raise RunError(f"The ranks' files differ in {key}. They may be from different saves.")
    return common


def _rng_state(file: dict) -> dict[str, Any]:
    return {key: file[key] for key in ("rng_state", *_OLD_RNG_KEYS) if key in file}


def _is_extra_state(key: str) -> bool:
    return key.endswith("_extra_state")


def _is_own(name: str) -> bool:
    return name.startswith("mp_rank_") and name.partition("/")[2] in (MODEL_FILE, OPTIMIZER_FILE)


def _read_optimizer(
    checkpoint: Checkpoint, files: dict[Rank, dict], order: dict[Rank, list[str]], hints: Hints
) -> Optimizer:
    """`order` has the names of each file's weights."""
    layout = checkpoint.layout
    saved: dict[Rank, Any] = {rank: file.get("optimizer") for rank, file in files.items()}
    chains = {rank: entry if isinstance(entry, list) else [entry] for rank, entry in saved.items()}
    load = cache(lambda where: read_archive(checkpoint.folder / where / OPTIMIZER_FILE, hints.allow_classes))
    optimizer = optim.read_settings([entry for chain in chains.values() for entry in chain], checkpoint)
    grouping = optim.ParamGrouping(checkpoint, optimizer.groups)
    reader = optim.StateReader(checkpoint)
    leaders = {experts: set(layout.leaders(experts)) for experts in (False, True)}
    for rank, chain in chains.items():
        where = layout.folder(rank)
        parts = grouping.optimizers_of(rank)
        if [name for chunk in held_weights(checkpoint, rank) for held in chunk for name in held.names] != order[rank]:
            raise RunError(f"The order of the weights in {where} is not one that is understood.")
        found = [optim.roles_of(optim.torch_state(entry)["param_groups"], checkpoint.args) for entry in chain]
        if found != [list(part.groups) for part in parts]:
            raise RunError(f"The optimizers and groups in {where} are not those that Megatron makes for the model.")
        for index, (part, entry) in enumerate(zip(parts, chain, strict=True)):
            if optimizer.kind != "distributed":
                _read_numbered(reader, part, entry, where)
            elif rank in leaders[part.is_expert]:
                reader.add_buffers(rank, part, load(where)[index] if len(parts) > 1 else load(where))
    optimizer = replace(optimizer, buffer_keys=reader.buffer_keys, is_unaligned=reader.is_unaligned)
    return replace(optimizer, tensors=reader.join(hints), step=reader.step)


def _write_optimizer(checkpoint: Checkpoint, optimizer: Optimizer) -> dict[Rank, tuple[Any, Any]]:
    """Each rank's `optimizer` entry, and what its distrib_optim.pt holds or None."""
    for name in optim.parameters(checkpoint):  # only this format shows their order. Any other's must be a GPTModel's
        if checkpoint.traits[name].dist_name and names.place_in_gpt(checkpoint.traits[name].spelling) is None:
            raise RunError(f"It goes by the order of the parameters, and the place of {name} is not known.")
    grouping = optim.ParamGrouping(checkpoint, optimizer.groups)
    leaders = {experts: set(checkpoint.layout.leaders(experts)) for experts in (False, True)}
    saved: dict[Rank, tuple[Any, Any]] = {}
    for rank in checkpoint.layout.ranks():
        entries = []
        flats = []
        for part in grouping.optimizers_of(rank):
            groups = [grouping.settings(role, part.is_expert) for role in part.groups]
            if optimizer.kind == "distributed":
                entries.append({"optimizer": {"param_groups": groups}, **optimizer.extras})
            else:
                entries.append(_write_numbered(checkpoint, optimizer, part, groups))
            has_buffers = optimizer.kind == "distributed" and rank in leaders[part.is_expert]
            flats.append(optim.write_buffers(checkpoint, optimizer, rank, part) if has_buffers else None)
        if len(entries) == 1:
            saved[rank] = entries[0], flats[0]
        else:
            saved[rank] = entries, None if all(each is None for each in flats) else flats
    return saved


def _read_numbered(reader: optim.StateReader, part: optim.LocalOptimizer, entry: dict, where: str) -> None:
    inner = optim.torch_state(entry)
    state = dict(inner["state"])
    for index, (members, group) in enumerate(zip(part.groups.values(), inner["param_groups"], strict=True)):
        if len(group["params"]) != len(members):
            raise RunError(
                f"Group {index} in {where} has {len(group['params'])} parameters, and the model has {len(members)} "
                "tensors for it. Some may be frozen, or be buffers."
            )
        for held, number in zip(members, group["params"], strict=True):
            for key, value in state.pop(number, {}).items():
                if key == "step":
                    reader.add_step(value)
                else:
                    reader.add(key, held, value)
        if inner is not entry:
            halves = [held for held in members if reader.weight(held).dtype.itemsize < 4]
            if len(halves) != len(entry[optim.MASTER_WEIGHTS][index]):
                raise RunError(f"Group {index} in {where} has not one master weight for each 16-bit weight.")
            for held, master in zip(halves, entry[optim.MASTER_WEIGHTS][index], strict=True):
                reader.add(MASTER, held, master)
    if state:
        raise RunError(f"{where} has state for a parameter {next(iter(state))}, which is in no group.")


def _write_numbered(
    checkpoint: Checkpoint, optimizer: Optimizer, part: optim.LocalOptimizer, groups: list[dict]
) -> dict:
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
    inner = {"state": state, "param_groups": groups}
    if optimizer.kind == "plain":
        return inner
    return {"optimizer": inner, **optimizer.extras, optim.MASTER_WEIGHTS: masters}
