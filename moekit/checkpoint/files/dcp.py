"""The container under `torch_dist`: torch.distributed.checkpoint's .metadata, and the chunks that it points to."""

import math
import pickle
import struct
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.checkpoint.files.archive import MAX_PICKLE_BYTES, Span, read_archive, write_archive
from moekit.checkpoint.files.pickles import Unpickler
from moekit.checkpoint.files.safetensors import plan_shards
from moekit.checkpoint.model.names import some
from moekit.checkpoint.model.tiled import Shape, Tile, Tiled
from moekit.checkpoint.model.view import Advance, Output
from moekit.io.messages import RunError
from moekit.torch_internals import storage_info

INDEX = ".metadata"
# A data file ends with the offset at which each of its items ends, and then these, the last of which is a version.
_LAST_BYTES = b"moekit\0\1"
_EXPECTED = ("torch.distributed.", "torch.serialization._get_layout", "pathlib.", "builtins.getattr", "megatron.")


class Contents(NamedTuple):
    tensors: dict[str, Tiled]
    objects: dict[str, Callable[[], Any]]
    notes: list[str]


class Stacked(NamedTuple):
    """A tensor to write, as its parts along its first axes. With no such axes, the one part's index is ()."""

    counts: Shape
    parts: dict[Shape, Tiled]

    def whole(self) -> Tiled:
        sample = next(iter(self.parts.values()))
        shape = (1,) * len(self.counts) + sample.shape
        origin = (0,) * len(sample.shape)
        tiles = (Tile(index + origin, shape, part.reshape(*shape).load) for index, part in self.parts.items())
        return Tiled(self.counts + sample.shape, sample.dtype, tuple(tiles))


def _read_index(folder: Path) -> tuple[Any, set[str]]:
    """The index, and the names in it that no checkpoint of Megatron's should have."""
    path = folder / INDEX
    if not path.is_file():
        raise RunError(f"{path} is missing, so the save did not finish.")
    if path.stat().st_size > MAX_PICKLE_BYTES:
        raise RunError(f"{path} is over the limit of {MAX_PICKLE_BYTES // 2**30} GiB.")
    with path.open("rb") as file:
        unpickler = Unpickler(file, str(path), allowed=None)
        index = unpickler.load()
    return index, {name for name in unpickler.met if not name.startswith(_EXPECTED)}


def stored_keys(folder: Path) -> Collection[str]:
    return _read_index(folder)[0].state["state_dict_metadata"].keys()


def read(folder: Path, allowed: Collection[str]) -> Contents:
    """Checks that every chunk lies within its file, and reads none."""
    path = folder / INDEX
    index, unknown = _read_index(folder)
    try:
        contents = _contents(folder, index.state, allowed)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it holds {some(unknown)}, which was not run" if unknown else repr(error)
        raise RunError(f"{path} is not a distributed checkpoint's index ({cause}).") from None
    return contents._replace(notes=[f"{path} holds {some(unknown)}, which was not run."] if unknown else [])


def read_own(folder: Path) -> Contents:
    """For a checkpoint that moekit wrote itself, in whose index an unknown class means that someone changed it."""
    contents = read(folder, allowed=())
    if contents.notes:
        raise RunError(contents.notes[0])
    return contents


def outputs(tensors: Mapping[str, Stacked], objects: Mapping[str, Any], max_shard_bytes: int) -> list[Output]:
    """The index is the last, as it needs the others to have been written."""
    from torch.distributed.checkpoint import metadata  # takes a second

    entries: dict[str, Any] = {key: metadata.BytesStorageMetadata() for key in objects}
    items: dict[Any, Any] = {metadata.MetadataIndex(key): [value] for key, value in objects.items()}
    for key, (counts, parts) in tensors.items():
        sample = next(iter(parts.values()))
        chunks = list[Any]()
        for index, part in parts.items():
            offset = torch.Size(index + (0,) * len(part.shape))
            shape = (1,) * len(index) + part.shape
            items[metadata.MetadataIndex(key, offset, len(chunks))] = part.reshape(*shape) if index else part
            chunks.append(metadata.ChunkStorageMetadata(offset, torch.Size(shape)))
        properties = metadata.TensorProperties(sample.dtype)
        entries[key] = metadata.TensorStorageMetadata(properties, torch.Size(counts + sample.shape), chunks)
    sizes: dict[Any, int] = {item: getattr(value, "nbytes", 0) for item, value in items.items()}
    files = {f"__{number}_0.distcp": own for number, own in enumerate(plan_shards(sizes, max_shard_bytes).values())}

    def write(own: list, path: Path, advance: Advance) -> None:
        ends = []
        with path.open("wb") as file:
            for item in own:
                write_archive(file, items[item], advance)
                ends.append(file.tell())
            file.write(struct.pack(f"<{len(ends)}Q", *ends) + _LAST_BYTES)

    def write_index(path: Path, advance: Advance) -> None:
        places = {}
        for name, own in files.items():
            for item, (start, end) in zip(own, pairwise((0, *_ends(path.with_name(name), len(own)))), strict=True):
                places[item] = storage_info(name, start, end - start)
        path.write_bytes(pickle.dumps(metadata.Metadata(entries, storage_data=places), protocol=4))

    data = [Output(name, sum(map(sizes.__getitem__, own)), partial(write, own)) for name, own in files.items()]
    return [*data, Output(INDEX, 0, write_index)]


def is_data_file(name: str) -> bool:
    return name.endswith(".distcp") and "/" not in name


def _ends(path: Path, count: int) -> tuple[int, ...]:
    """Where each item ends, in a file that `outputs` wrote. Another run may have done that, on another machine."""
    table = struct.Struct(f"<{count}Q{len(_LAST_BYTES)}s")
    start = path.stat().st_size - table.size
    with path.open("rb") as file:
        file.seek(max(start, 0))
        *ends, last = table.unpack(file.read().rjust(table.size))
    if last != _LAST_BYTES or ends[-1] != start:
        raise RunError(f"{path} is truncated or damaged. Copy it again, or delete it and write its rank again.")
    return tuple(ends)


def _contents(folder: Path, index: dict, allowed: Collection[str]) -> Contents:
    file_at = cache(partial(_file, folder))
    spans = {}
    for item, place in index["storage_data"].items():
        path, size = file_at(place.state["relative_path"])
        if place.state.get("transform_descriptors"):
            raise RunError(f"{path} is compressed or encrypted, and only plain chunks are read.")
        span = Span(path, place.state["offset"], place.state["length"])
        if not 0 <= span.start <= span.start + span.nbytes <= size:
            raise RunError(f"{path} is truncated: it ends before {item.state['fqn']} does.")
        spans[item.state["fqn"], tuple(item.state.get("offset") or ())] = span
    contents = Contents({}, {}, [])
    for key, entry in index["state_dict_metadata"].items():
        if entry.origin[1] == "BytesStorageMetadata":
            contents.objects[key] = partial(_object, spans[key, ()], allowed)
            continue
        properties = entry.state["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        tiles = []
        for chunk in entry.state["chunks"]:
            offset = tuple(chunk.state["offsets"])
            shape = tuple(chunk.state["sizes"])
            if 0 in shape:  # of a rank that an uneven split left nothing
                continue
            span = spans[key, offset]
            if math.prod(shape) * dtype.itemsize > span.nbytes:
                raise RunError(f"{span.path} has {span.nbytes:,} bytes for a {list(shape)} chunk of {key}: too few.")
            tiles.append(Tile(offset, shape, partial(_chunk, span, shape, dtype)))
        contents.tensors[key] = Tiled(tuple(entry.state["size"]), dtype, tuple(tiles))
        if sum(math.prod(tile.shape) for tile in tiles) != contents.tensors[key].numel:
            raise RunError(f"{folder} lacks parts of {key}.")
    return contents


def _file(folder: Path, name: str) -> tuple[Path, int]:
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise RunError(f"{folder / INDEX} points outside its folder, to {name}.")
    if not (folder / name).is_file():
        raise RunError(f"{folder / name} is missing, though {INDEX} lists it.")
    return folder / name, (folder / name).stat().st_size


def _object(span: Span, allowed: Collection[str]) -> Any:
    saved = read_archive(span, allowed)
    if not isinstance(saved, list) or not saved:
        raise RunError(f"{span.path} was not written by Megatron, which puts each object in a list.")
    return saved[0]


def _chunk(span: Span, shape: Shape, dtype: torch.dtype) -> Tensor:
    tensor = read_archive(span)
    if not isinstance(tensor, Tiled) or (tensor.numel, tensor.dtype) != (math.prod(shape), dtype):
        raise RunError(f"{span.path} does not hold, at byte {span.start}, the chunk that {INDEX} says.")
    return tensor.load().reshape(shape)
