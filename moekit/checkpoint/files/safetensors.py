"""A Hugging Face safetensors folder. A tensor is read only when it is asked for, and one shard is written at a time."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PurePath

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moekit.checkpoint.model.tiled import Tiled
from moekit.io.memory import check_room, host_room
from moekit.io.messages import RunError
from moekit.io.text_files import read_json_object

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
}
_FP8_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
_LENGTH_BYTES = 8  # with which a file starts: those of its header's length


def read_tensors(folder: Path, with_fp8: bool = False) -> dict[str, Tiled]:
    """Checks every file's header and length, and reads no weights. A single file outranks an index, as it does in
    transformers. `with_fp8` is for a caller that applies the scales."""
    dtypes = _DTYPES | (_FP8_DTYPES if with_fp8 else {})
    if (folder / SINGLE_FILE).exists():
        return _read_header(folder / SINGLE_FILE, dtypes)
    if not (folder / INDEX_FILE).exists():
        raise RunError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Pickles such as pytorch_model.bin are not read, "
            "since they can run code: load those in transformers and call save_pretrained."
        )
    tensors: dict[str, Tiled] = {}
    for file, listed in read_index(folder).items():
        if not (folder / file).is_file():
            raise RunError(f"{folder / file} is missing, though {INDEX_FILE} lists it.")
        found = _read_header(folder / file, dtypes)
        if absent := listed - found.keys():
            raise RunError(f"{folder / file} lacks {min(absent)}, which {INDEX_FILE} places there.")
        if unlisted := found.keys() - listed:
            raise RunError(f"{folder / file} holds {min(unlisted)}, which {INDEX_FILE} does not place there.")
        tensors |= found
    return tensors


def read_index(folder: Path) -> dict[str, set[str]]:
    """Each shard's file name, with the names of its tensors."""
    path = folder / INDEX_FILE
    shards = dict[str, set[str]]()
    weight_map = read_json_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise RunError(f"{path} needs a weight_map from tensor names to file names.")
    for name, file in weight_map.items():
        # By spelling alone: the files of the hub's cache are links out of their folder.
        if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
            raise RunError(f"{path} points outside its folder, to {file}.")
        shards.setdefault(file, set()).add(name)
    return shards


def _read_header(path: Path, dtypes: dict[str, torch.dtype]) -> dict[str, Tiled]:
    """safetensors checks the header, but gives no offsets, and would parse it again for each tensor that is read."""
    with path.open("rb") as file:  # first, since safetensors reports any failure to open as a missing file
        try:
            with safe_open(path, "pt"):
                header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        except SafetensorError as error:
            raise RunError(f"{path} is truncated, or is no safetensors file ({error}). Fetch it again.") from None
        data = file.tell()
    tensors = {}
    for name in sorted(header.keys() - {"__metadata__"}):
        entry = header[name]
        if (dtype := dtypes.get(entry["dtype"])) is None:
            raise RunError(
                f"{path}: {name} is {entry['dtype']}. Quantised weights are not read, only {', '.join(dtypes)}."
            )
        shape = tuple(entry["shape"])
        start = data + entry["data_offsets"][0]
        tensors[name] = Tiled.lazy(shape, dtype, partial(_load, str(path), start, shape, dtype))
    return tensors


def _load(path: str, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The mapping ends with the tensor. One that stayed would keep every page that was ever read in memory."""
    end = start + math.prod(shape) * dtype.itemsize
    if start == end:
        return torch.empty(shape, dtype=dtype, device="cpu")
    raw = torch.from_file(path, shared=False, size=end, dtype=torch.uint8, device="cpu")[start:]
    return (raw.clone() if start % dtype.itemsize else raw).view(dtype).view(shape)


def write_tensors(
    folder: Path, tensors: Mapping[str, Tiled], max_shard_bytes: int, advance: Callable[[float], None]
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


def _write_shard(path: Path, tensors: Mapping[str, Tiled], advance: Callable[[float], None]) -> None:
    loaded = {}
    for name, tensor in tensors.items():
        # A copy: safetensors refuses tensors that share memory, and a view would keep its source mapped.
        loaded[name] = tensor.load().clone(memory_format=torch.contiguous_format)
        advance(tensor.nbytes / 2)
    try:
        write_file(path, loaded)
    except SafetensorError as error:
        raise RunError(f"Cannot write {path.name}: {error}") from None
    advance(sum(tensor.nbytes for tensor in tensors.values()) / 2)


def write_file(path: Path, tensors: dict[str, Tensor]) -> None:
    """With the permissions of any other file. safetensors makes its files private, whatever the umask."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)
