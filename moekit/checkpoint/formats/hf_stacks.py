"""Experts that a Hugging Face file holds in one tensor, as each expert's own tensors, and back.

transformers stacks them as [E, out, in], with all gate rows before the up rows. An interleaved family has [E, in, out],
in which gate and up columns alternate.
"""

import re
from collections import defaultdict

import torch
from torch import Tensor

from moekit.checkpoint.names import some
from moekit.checkpoint.tiled import Tiled, cat, stack
from moekit.families.family import ExpertNames
from moekit.io.messages import RunError

_STACK = re.compile(r"(model\.layers\.\d+\.)\w+\.experts\.(gate_up_proj|down_proj)(_bias)?")
_OF_EXPERT = re.compile(r"(model\.layers\.\d+\.)\w+\.experts\.(\d+)\.\w+\.(weight|bias)")


def unstacked(stored: dict[str, Tiled], names: ExpertNames) -> dict[str, Tiled]:
    """With the per-expert keys that most published checkpoints have."""
    result: dict[str, Tiled] = {}
    for key, tensor in stored.items():
        found = _experts_in(key, tensor, names) or {key.replace(".mlp.", f".{names.block}."): tensor}
        if twice := [each for each in found if each in result]:
            raise RunError(f"The checkpoint has {some(twice)} twice, under different keys.")
        result |= found
    return result


def stacked(tensors: dict[str, Tiled], names: ExpertNames) -> dict[str, Tiled]:
    """The opposite of `unstacked`, under the names of transformers' own parameters. Experts come in their order."""
    result = {}
    stacks: dict[str, list[Tiled]] = defaultdict(list)
    for key, tensor in tensors.items():
        if not (match := _OF_EXPERT.fullmatch(key)):
            result[key.replace(f".{names.block}.", ".mlp.")] = tensor
            continue
        layer, expert, kind = match.groups()
        gate, up, down = (f"{layer}{module}.{kind}" for module in names.of_expert(expert))
        end = "_bias" if kind == "bias" else ""
        if key == gate:
            stacks[f"{layer}mlp.experts.gate_up_proj{end}"].append(_joined([tensor, tensors[up]], names))
        elif key == down:
            stacks[f"{layer}mlp.experts.down_proj{end}"].append(_joined([tensor], names))
    return result | {key: stack(parts) for key, parts in stacks.items()}


def _experts_in(key: str, tensor: Tiled, names: ExpertNames) -> dict[str, Tiled]:
    """Nothing, if the tensor is no stack of experts."""
    if not (match := _STACK.fullmatch(key)):
        return {}
    layer, projection, bias = match.groups()
    count = 2 if projection == "gate_up_proj" else 1
    if len(tensor.shape) != (2 if bias else 3) or tensor.shape[-1 if names.is_interleaved else 1] % count:
        return {}
    found = {}
    for expert, own in enumerate(tensor.unbind()):
        gate, up, down = names.of_expert(expert)
        for module, part in zip((gate, up) if count == 2 else (down,), _parts(own, count, names), strict=True):
            found[f"{layer}{module}.{'bias' if bias else 'weight'}"] = part
    return found


def _parts(whole: Tiled, count: int, names: ExpertNames) -> list[Tiled]:
    if not names.is_interleaved:
        return whole.chunk(count)
    shape = (whole.shape[-1] // count, *whole.shape[:-1])

    def part(first: int) -> Tiled:
        return Tiled.lazy(shape, whole.dtype, lambda: whole.load()[..., first::count].t())

    return list(map(part, range(count)))


def _joined(parts: list[Tiled], names: ExpertNames) -> Tiled:
    if not names.is_interleaved:
        return cat(parts)
    rows, *columns = parts[0].shape

    def load() -> Tensor:
        return torch.stack([part.load().t() for part in parts], dim=-1).flatten(-2)

    return Tiled.lazy((*columns, rows * len(parts)), parts[0].dtype, load)
