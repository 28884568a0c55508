"""The zip files of `torch.save`, a tensor at a time.

`torch.load` imports the classes that a file names and maps the whole file, and `torch.save` wants every tensor in
memory at once. Here the tensors are `Tiled`, so a shard may be larger than the machine's memory.
"""

import collections
import io
import mmap
import os
import pickle
import struct
import types
import zipfile
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import torch
from torch import Tensor

from moekit.checkpoint.files.pickles import Foreign, Unpickler, foreign
from moekit.checkpoint.model.tiled import Shape, Tiled, bits, tensors_in
from moekit.checkpoint.model.view import Advance, Output
from moekit.io.messages import RunError

MAX_PICKLE_BYTES = 2**30  # of what is not a tensor

_STORAGES = {
    **{"Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8},
    **{"Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128},
}
_STORAGE_NAMES = {dtype: f"{name}Storage" for name, dtype in _STORAGES.items()}
_HEADER_BYTES = 30
_ZIP64_BYTES = 20
_ALIGNMENT = 64


class Span(NamedTuple):
    path: Path
    start: int
    nbytes: int


def read_archive(where: Path | Span, allowed: Collection[str] | None = ()) -> Any:
    """What was saved, with a `Tiled` for each tensor. `torch_dist` has many archives in a file, each in a span."""
    path = where if isinstance(where, Path) else where.path
    if not path.is_file():
        raise RunError(f"{path} is missing.")
    span = where if isinstance(where, Span) else Span(path, 0, path.stat().st_size)
    with _Window(span) as file:
        try:
            records = _records(file, span)
        except (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError):
            raise RunError(f"{path} is truncated or damaged, or was not written by torch.save 1.6 or newer.") from None
    if "byteorder" in records and _contents(records["byteorder"]) != b"little":
        raise RunError(f"{path} was written by a big-endian machine, and only little-endian files are read.")
    return _TensorUnpickler(path, records, allowed).load()


def write_archive(file: IO[bytes], tree: Any, advance: Advance) -> None:
    """Appends to `file` what `torch.load` reads as `tree`. `advance` is told of the tensors' bytes as they go out."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(tree)
    start = file.tell()
    stream = types.SimpleNamespace(write=file.write, flush=lambda: None)  # with no `tell`, offsets count from here

    def add(name: str, pieces: Iterable[Any]) -> None:
        info = zipfile.ZipInfo(f"archive/{name}")
        padding = -(file.tell() - start + _HEADER_BYTES + len(info.filename) + _ZIP64_BYTES + 4) % _ALIGNMENT
        info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)  # so that a mapped tensor is aligned
        with archive.open(info, "w", force_zip64=True) as record:
            record.writelines(pieces)

    def contents(tensor: Tiled) -> Iterable[Any]:
        for band in tensor.bands():
            yield bits(band).view(torch.uint8).numpy()
            advance(band.nbytes)
            if band.nbytes >= 2**20 and hasattr(os, "posix_fadvise"):  # the disk starts now, not at the last fsync
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with zipfile.ZipFile(cast(IO[bytes], stream), "w") as archive:
        add("data.pkl", [pickled.getvalue()])
        add("byteorder", [b"little"])
        for key, tensor in enumerate(pickler.tensors):
            add(f"data/{key}", contents(tensor))
        add("version", [b"3\n"])


def archive_output(name: str, tree: Any) -> Output:
    def write(path: Path, advance: Advance) -> None:
        with path.open("wb") as file:
            write_archive(file, tree, advance)

    return Output(name, sum(each.nbytes for each in tensors_in(tree)), write)


class _Window(io.FileIO):
    """Part of a file, as if it were all of it."""

    def __init__(self, span: Span) -> None:
        super().__init__(span.path)
        self.start = span.start
        self.end = span.start + span.nbytes

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        base = {io.SEEK_SET: self.start, io.SEEK_CUR: super().tell(), io.SEEK_END: self.end}[whence]
        return super().seek(max(self.start, base + offset)) - self.start

    def tell(self) -> int:
        return super().tell() - self.start

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, self.end - super().tell())
        return super().read(left if size is None or size < 0 else min(size, left))


def _records(file: _Window, span: Span) -> dict[str, Span]:
    records = {}
    for info in zipfile.ZipFile(file).infolist():
        file.seek(info.header_offset)
        magic, name_bytes, extra_bytes = struct.unpack("<4s22xHH", file.read(_HEADER_BYTES))
        start = info.header_offset + _HEADER_BYTES + name_bytes + extra_bytes
        if magic != b"PK\3\4" or info.compress_type != zipfile.ZIP_STORED or start + info.file_size > span.nbytes:
            raise zipfile.BadZipFile
        records[info.filename.partition("/")[2]] = Span(span.path, span.start + start, info.file_size)
    if "data.pkl" not in records:
        raise zipfile.BadZipFile
    return records


def _contents(span: Span) -> bytes:
    if span.nbytes > MAX_PICKLE_BYTES:
        raise RunError(f"{span.path} is over the limit of {MAX_PICKLE_BYTES // 2**30} GiB for what is not a tensor.")
    with span.path.open("rb") as file:
        file.seek(span.start)
        return file.read(span.nbytes)


class _Storage(NamedTuple):
    span: Span
    dtype: torch.dtype


class _TensorUnpickler(Unpickler):
    def __init__(self, path: Path, records: dict[str, Span], allowed: Collection[str] | None) -> None:
        super().__init__(io.BytesIO(_contents(records["data.pkl"])), str(path), allowed)
        self.records = records

    def find_class(self, module: str, name: str) -> Any:
        return _REBUILDERS.get(f"{module}.{name}") or super().find_class(module, name)

    def persistent_load(self, pid: Any) -> _Storage:
        return _Storage(self.records[f"data/{pid[2]}"], pid[1])


def _tensor(storage: _Storage, offset: int, shape: Shape, strides: Shape, *rest: Any) -> Tiled:
    dtype = rest[2] if len(rest) > 2 and isinstance(rest[2], torch.dtype) else storage.dtype
    if 0 in shape:
        return Tiled(tuple(shape), dtype)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min(offset, *shape, *strides, 0) < 0 or (offset + extent) * dtype.itemsize > storage.span.nbytes:
        raise ValueError("a tensor reaches outside its storage")
    span = Span(storage.span.path, storage.span.start + offset * dtype.itemsize, extent * dtype.itemsize)
    return Tiled.lazy(shape, dtype, partial(_map, span, dtype, shape, strides))


def _map(span: Span, dtype: torch.dtype, shape: Shape, strides: Shape) -> Tensor:
    """The mapping ends with the tensor, and takes its pages out of this process's memory."""
    skip = span.start % mmap.ALLOCATIONGRANULARITY
    with span.path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), skip + span.nbytes, access=mmap.ACCESS_COPY, offset=span.start - skip)
    raw = torch.frombuffer(mapped, dtype=torch.uint8, offset=skip)
    return (raw.clone() if skip % dtype.itemsize else raw).view(dtype).as_strided(shape, strides)


_REBUILDERS: dict[str, Any] = {
    **{f"torch.{name}": dtype for dtype, name in _STORAGE_NAMES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,  # its dtype follows the hooks
    "torch._utils._rebuild_parameter": lambda data, *rest: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, attributes: rebuild(*arguments),
}


class _StorageOf(NamedTuple):
    tensor: Tiled


class _Pickler(pickle._Pickler):  # noqa: SLF001
    """The C pickler would import each class to check its name."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)  # as torch.save, and all that its weights_only loader reads
        self.tensors: list[Tiled] = []

    def save_global(self, obj: Any, name: str | None = None) -> None:
        if isinstance(obj, type) and issubclass(obj, Foreign):
            self.write(pickle.GLOBAL + "{}\n{}\n".format(*obj.origin).encode())  # type: ignore[attr-defined]
        else:
            super().save_global(obj, name)  # type: ignore[misc]

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Tiled):
            return NotImplemented
        strides = torch.empty(obj.shape, device="meta").stride()
        arguments: tuple = (_StorageOf(obj), 0, obj.shape, strides, False, collections.OrderedDict())
        if obj.dtype in _STORAGE_NAMES:
            return foreign("torch._utils", "_rebuild_tensor_v2"), arguments
        return foreign("torch._utils", "_rebuild_tensor_v3"), (*arguments, obj.dtype)

    def memoize(self, obj: Any) -> None:
        """Each use of a tensor gets its own. Parameters that shared their step count would all advance it."""
        if not isinstance(obj, Tiled):
            super().memoize(obj)  # type: ignore[misc]

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, _StorageOf):
            return None
        self.tensors.append(obj.tensor)
        key = str(len(self.tensors) - 1)
        if name := _STORAGE_NAMES.get(obj.tensor.dtype):
            return "storage", foreign("torch", name), key, "cpu", obj.tensor.numel
        return "storage", foreign("torch.storage", "UntypedStorage"), key, "cpu", obj.tensor.nbytes
