"""A checkpoint that any layout can load.

    .metadata, *.distcp   torch.distributed.checkpoint, with the keys model/NAME and optimizer/NAME/KEY
    values.pt             what is not a tensor: each parameter's optimizer settings, and the user's `extra`
    moekit.json           {"format_version": 1, "seed": ..., "batches": ..., "converted": the settings from `moefy`}

NAME is a tensor's name in the whole model, so stages never share a key, except for a tied weight.
"""

import io
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from moekit.checkpoint.files.dcp import INDEX, read_own
from moekit.checkpoint.files.pickles import load_values, no_further_classes
from moekit.checkpoint.model.tiled import Tiled
from moekit.conversion.settings import check_same_routing, settings_of
from moekit.distributed.agreement import failing_together, on_first_rank
from moekit.io.messages import as_value_error
from moekit.io.staging import StagedFolder, check_target, real_place
from moekit.io.text_files import read_json_object
from moekit.sharding.parameters import fill_share, first_names

FORMAT_VERSION = 1
_MARKER = "moekit.json"
_VALUES = "values.pt"


def save(
    path: Path, state: dict[str, Tensor], skeleton: nn.Module, optimizer: Optimizer | None, random: dict, extra: Any
) -> None:
    """Written beside `path` and then renamed, so an earlier checkpoint there lasts until this one is whole."""
    tensors = {f"model/{name}": tensor.detach() for name, tensor in state.items()}
    settings = {}
    with failing_together():
        if optimizer is not None:
            for name, (parameter, group) in _optimized(optimizer, state).items():
                own = optimizer.state.get(parameter, {})
                tensors |= {f"optimizer/{name}/{key}": each for key, each in own.items() if isinstance(each, Tensor)}
                plain = {key: each for key, each in own.items() if not isinstance(each, Tensor)}
                settings[name] = {"group": {key: group[key] for key in group.keys() - _MEMBERS}, "state": plain}
        mine = _dumps({"optimizer": settings, "kind": type(optimizer).__name__, "extra": extra})
    staged = StagedFolder(real_place(path), _beside(path, "partial"))

    def begin() -> None:
        _check_replaceable(path)
        staged.begin()

    def end() -> None:
        first, *others = map(_loads, everyones)
        first["optimizer"] |= {name: each for other in others for name, each in other["optimizer"].items()}
        torch.save(first, staged.draft / _VALUES)
        marker = {"format_version": FORMAT_VERSION, **random, "converted": settings_of(skeleton)}
        (staged.draft / _MARKER).write_text(json.dumps(marker) + "\n")
        _check_replaceable(path)
        _copy_other_files(staged.place, staged.draft)
        staged.commit(replaced=_beside(path, "replaced"))

    everyones: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(mine, everyones if dist.get_rank() == 0 else None, dst=0)
    on_first_rank(begin)
    with failing_together():
        if not staged.draft.is_dir():
            raise ValueError(f"{path} must be on a file system that all ranks share.")
    dcp.save(tensors, checkpoint_id=staged.draft)
    on_first_rank(end)


def load(path: Path, state: dict[str, Tensor], skeleton: nn.Module, optimizer: Optimizer | None) -> tuple[dict, Any]:
    """Returns the state of the dropout, and `extra`. Names, shapes and sizes are checked before anything changes."""
    with failing_together(), as_value_error():
        random = _read_marker(path, skeleton)
        stored = read_own(path).tensors
        values = load_values(path / _VALUES, path / _VALUES)
        _check_model(path, stored, skeleton)
        tensors = {f"model/{name}": tensor.detach() for name, tensor in state.items()}
        if optimizer is not None:
            packed, optimizer_tensors = _empty_optimizer_state(path, optimizer, state, stored, values)
            tensors |= optimizer_tensors
    with failing_together(), as_value_error(), no_further_classes(), torch.no_grad():
        for key, tensor in tensors.items():
            fill_share(tensor, stored[key])  # and not `dcp.load`, which would run any pickle that the files hold
    if optimizer is not None:
        optimizer.load_state_dict(packed)
    return random, values["extra"]


_MEMBERS = {"params", "param_names"}  # a group's keys that are not settings


def _optimized(optimizer: Optimizer, state: dict[str, Tensor]) -> dict[str, tuple[Tensor, dict]]:
    """Each of the optimizer's parameters and its group, by name, in the optimizer's order."""
    names = {tensor: name for name, tensor in state.items()}
    members = [(parameter, group) for group in optimizer.param_groups for parameter in group["params"]]
    if any(parameter not in names for parameter, _ in members):
        raise ValueError("The optimizer has parameters that are not this model's. Build it from sharded.parameters().")
    return {names[parameter]: (parameter, group) for parameter, group in members}


def _empty_optimizer_state(
    path: Path, optimizer: Optimizer, state: dict[str, Tensor], stored: dict[str, Tiled], values: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A state dictionary for the optimizer, and its tensors, which are still to be read, by their keys."""
    if not values["optimizer"]:
        raise ValueError(f"{path} was saved without an optimizer.")
    if values["kind"] != type(optimizer).__name__:
        raise ValueError(f"{path} holds the state of {values['kind']}, not of {type(optimizer).__name__}.")
    keys: dict[str, list[str]] = {}
    for key in stored:
        keys.setdefault(key.rpartition("/")[0], []).append(key)
    packed: dict[str, Any] = optimizer.state_dict() | {"state": {}}
    tensors: dict[str, Tensor] = {}
    firsts: dict[int, str] = {}  # each group's first parameter
    groups = {index: group for group in packed["param_groups"] for index in group["params"]}
    for index, (name, (parameter, _)) in enumerate(_optimized(optimizer, state).items()):
        if name not in values["optimizer"]:
            raise ValueError(f"The optimizer that was saved in {path} did not hold {name}.")
        saved = values["optimizer"][name]
        first = firsts.setdefault(id(groups[index]), name)
        if values["optimizer"][first]["group"] != saved["group"]:
            raise ValueError(f"{first} and {name} were saved with different settings, but are in one group here.")
        groups[index].update(saved["group"])
        own = {key: _empty_like(stored[key], parameter, key) for key in keys.get(f"optimizer/{name}", ())}
        tensors |= own
        if own or saved["state"]:
            packed["state"][index] = saved["state"] | {key.rpartition("/")[2]: each for key, each in own.items()}
    return packed, tensors


def _empty_like(stored: Tiled, parameter: Tensor, key: str) -> Tensor:
    if stored.shape == parameter.shape and isinstance(parameter, DTensor):
        return torch.empty_like(parameter, dtype=stored.dtype)
    if stored.numel != 1:
        raise ValueError(f"{key} is neither a number nor shaped as its parameter, so it has no place in a layout.")
    return torch.empty(stored.shape, dtype=stored.dtype)


def _beside(path: Path, ending: str) -> Path:
    place = real_place(path)
    return place.with_name(f".{place.name}.{ending}")


def _read_marker(path: Path, skeleton: nn.Module) -> dict[str, int]:
    if not (path / _MARKER).is_file():
        if (earlier := _beside(path, "replaced")).exists():
            raise ValueError(f"A save to {path} was cut off in its last moment. The checkpoint before it is {earlier}.")
        raise ValueError(f"{path} has no {_MARKER}, so save did not write it. For safetensors, use load_pretrained.")
    marker = read_json_object(path / _MARKER)
    if (version := marker.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, and this moekit reads {FORMAT_VERSION}.")
    random = {key: marker.get(key) for key in ("seed", "batches")}
    if not all(type(each) is int and each >= 0 for each in random.values()):
        raise ValueError(f'{path / _MARKER} needs the whole numbers "seed" and "batches".')
    check_same_routing(marker.get("converted"), skeleton, path)
    for name in (INDEX, _VALUES):
        if not (path / name).is_file():
            raise ValueError(f"{path / name} is missing.")
    return random  # type: ignore[return-value]


def _check_model(path: Path, stored: dict[str, Tiled], skeleton: nn.Module) -> None:
    names = first_names(skeleton)
    ours = {name: list(each.shape) for name, each in skeleton.state_dict().items() if names[name] == name}
    theirs = {key[len("model/") :]: list(each.shape) for key, each in stored.items() if key.startswith("model/")}
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            shapes = [each.get(name, "absent") for each in (theirs, ours)]
            raise ValueError(f"{path} is of another model: {name} is {shapes[0]} there, and {shapes[1]} here.")


def _check_replaceable(path: Path) -> None:
    """A save may take the place of a checkpoint or of an empty folder, and of nothing else."""
    if not (path / _MARKER).is_file():
        with as_value_error():
            check_target(path)


def _copy_other_files(earlier: Path, draft: Path) -> None:
    """What the user keeps with a checkpoint, such as a tokenizer, stays."""
    for path in earlier.glob("*"):
        if path.name not in (INDEX, _MARKER, _VALUES) and path.suffix != ".distcp":
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, draft / path.name)


def _dumps(value: Any) -> bytes:
    """Refuses now what could not be loaded later."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        _loads(buffer.getvalue())
    except Exception as error:  # pickling has no one kind of error
        raise ValueError("extra and the optimizer's settings may hold only tensors and plain Python values.") from error
    return buffer.getvalue()


def _loads(data: bytes) -> Any:
    return load_values(io.BytesIO(data), _VALUES)
