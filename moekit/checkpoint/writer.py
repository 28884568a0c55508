"""Lazy tensors into a Hugging Face safetensors folder, with one shard in memory at a time."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from moekit.checkpoint.reader import INDEX_FILE, SINGLE_FILE, LazyTensor
from moekit.io.memory import check_room, host_room
from moekit.io.messages import RunError


def write_tensors(
    folder: Path, tensors: Mapping[str, LazyTensor], max_shard_bytes: int, advance: Callable[[float], None]
) -> None:
    """`advance` is told of progress in bytes: half of a tensor's when it is made, and half when it is written."""
    shards = plan_shards({name: tensor.nbytes for name, tensor in tensors.items()}, max_shard_bytes)
    largest = max((sum(tensors[name].nbytes for name in names) for names in shards.values()), default=0)
    advice = "A file is built in memory, and holds whole tensors up to --max-shard-size."
    check_room("The largest weights file", largest, "host", host_room(), advice)
    for file, names in shards.items():
        _write_shard(folder / file, {name: tensors[name] for name in names}, advance)
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {name: file for file, names in shards.items() for name in names},
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def plan_shards(sizes: Mapping[str, int], max_shard_bytes: int) -> dict[str, list[str]]:
    """Each file's tensors, in the order given. A tensor over the limit gets a file of its own."""
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if not shards or size > room:
            shards.append([])
            room = max_shard_bytes
        shards[-1].append(name)
        room -= size
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": names for number, names in enumerate(shards, 1)}


def _write_shard(path: Path, tensors: Mapping[str, LazyTensor], advance: Callable[[float], None]) -> None:
    loaded = {}
    for name, tensor in tensors.items():
        # A copy: safetensors refuses tensors that share memory, and a view would keep its source mapped.
        loaded[name] = tensor.load().clone(memory_format=torch.contiguous_format)
        advance(tensor.nbytes / 2)
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(loaded, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise RunError(f"Cannot write {path.name}: {error}") from None
    path.chmod(mode)  # safetensors makes its files private, whatever the umask
    advance(sum(tensor.nbytes for tensor in tensors.values()) / 2)
