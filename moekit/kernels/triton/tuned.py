"""The file in which `moekit tune` stores its winners. Training only reads it. docs/tuning.md has the format."""

import json
import os
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moekit.io.messages import RunError, one_line
from moekit.io.text_files import read_json_object
from moekit.kernels.triton.candidates import all_candidates
from moekit.kernels.triton.tiles import ROW_GEMMS, Tile, Tiling, architecture

FORMAT = "moekit-tiles"
FORMAT_VERSION = 1
PATH_VARIABLE = "MOEKIT_TILES"

_TUNE_AGAIN = "Run `moekit tune` again."


class Key(NamedTuple):
    """What tiles were timed on."""

    card: str
    triton: str  # its version
    dtype: str
    hidden_size: int
    expert_size: int
    gated: bool
    rows_per_expert: int

    @classmethod
    def on(cls, device: torch.device, dtype: torch.dtype, *shape: Any) -> "Key":
        """`shape` is the last four fields."""
        import triton

        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"
        return cls(card, triton.__version__, str(dtype).removeprefix("torch."), *shape)


class Damaged(RunError):
    """A file that `moekit tune` sets aside and starts anew."""


def path() -> Path:
    cache_folder = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get(PATH_VARIABLE) or f"{cache_folder}/moekit/tiles.json"))


def read(file: Path) -> dict[Key, Tiling]:
    """Raises a `RunError` for a file that cannot be used. One that is missing has no entries."""
    if not os.path.exists(file):
        return {}
    if not os.access(file, os.R_OK) or not file.is_file():
        raise RunError(f"{file} is not a file that this user may read. Set {PATH_VARIABLE} to another file.")
    try:
        content = read_json_object(file)
    except RunError as error:
        raise Damaged(str(error)) from None
    if content.get("format") != FORMAT:
        raise RunError(f"{file} was not written by moekit tune. Set {PATH_VARIABLE} to another file.")
    version = content.get("format_version")
    if not isinstance(version, int):
        raise Damaged(f"{file} has no format version.")
    if version != FORMAT_VERSION:
        raise RunError(
            f"{file} has format version {version}, and this moekit reads version {FORMAT_VERSION}. "
            f"Upgrade moekit, or set {PATH_VARIABLE} to another file."
        )
    try:
        return dict(map(_parse, content["entries"]))
    except (KeyError, TypeError) as error:
        raise Damaged(f"{file} has a damaged entry ({type(error).__name__}: {one_line(error)}).") from None


def _parse(entry: dict[str, Any]) -> tuple[Key, Tiling]:
    key = Key(*(entry[name] for name in Key._fields))
    tiling = Tiling(*(Tile(**entry["tiles"][gemm]) for gemm in Tiling._fields))
    for record in (key, *tiling):
        for name, kind in type(record).__annotations__.items():
            if type(getattr(record, name)) is not kind:
                raise TypeError(f"{name} is {getattr(record, name)!r}")
    return key, tiling


def as_text(entries: dict[Key, Tiling]) -> str:
    listed = [
        key._asdict() | {"tiles": {gemm: tile._asdict() for gemm, tile in tiling._asdict().items()}}
        for key, tiling in entries.items()
    ]
    return json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, "entries": listed}, indent=1) + "\n"


def find(key: Key, device: torch.device, dtype: torch.dtype) -> Tiling | None:
    """The entry for this card and shape whose rows per expert are nearest, within a factor of two."""
    file = path()
    entries = _read_once(file)
    rows = key.rows_per_expert
    near = [
        each
        for each in entries
        if each._replace(triton=key.triton, rows_per_expert=rows) == key
        and rows / 2 <= each.rows_per_expert <= rows * 2
    ]
    near.sort(key=lambda each: abs(each.rows_per_expert - rows))
    for each in near:
        if each.triton == key.triton and is_offered(entries[each], device, dtype):
            return entries[each]
    if near:
        _warn_once(f"The tiles in {file} were tuned with another version of Triton or moekit. {_TUNE_AGAIN}")
    return None


def is_stored(tiling: Tiling | None) -> bool:
    return tiling in _read_once(path()).values()


def is_offered(tiling: Tiling, device: torch.device, dtype: torch.dtype) -> bool:
    """Only candidates are known to compute the right thing."""
    tiles = tiling._asdict()
    known = all(tile in all_candidates(architecture(device), dtype, gemm) for gemm, tile in tiles.items())
    return known and len({tiles[gemm].rows for gemm in ROW_GEMMS}) == 1


@cache
def _read_once(file: Path) -> dict[Key, Tiling]:
    try:
        return read(file)
    except RunError as error:
        _warn_once(f"{error} {_TUNE_AGAIN}" if isinstance(error, Damaged) else str(error))
        return {}


@cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"{problem} Until then moekit will use its default tiles.", stacklevel=1)
