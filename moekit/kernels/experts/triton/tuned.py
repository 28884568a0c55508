"""The file in which `moekit tune` stores its winners. Training only reads it. docs/tuning.md has the format."""

import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moekit.io.messages import RunError, one_line
from moekit.io.text_files import read_json_object
from moekit.kernels.backends import chosen_once
from moekit.kernels.experts.triton.tiles import (
    HALF_AN_SM,
    ROW_GEMMS,
    AnyTile,
    HopperTile,
    Tile,
    Tiling,
    all_candidates,
    architecture,
)

FORMAT = "moekit-tiles"
FORMAT_VERSION = 2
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


class Entry(NamedTuple):
    fastest: Tiling
    portable: Tiling  # for the calls that Hopper's kernels do not take. It is `fastest` itself if that has none


class Damaged(RunError):
    """A file that `moekit tune` sets aside and starts anew."""


def path() -> Path:
    cache_folder = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get(PATH_VARIABLE) or f"{cache_folder}/moekit/tiles.json"))


def read(file: Path) -> dict[Key, Entry]:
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
    if not 1 <= version <= FORMAT_VERSION:
        raise RunError(
            f"{file} has format version {version}, and this moekit reads up to version {FORMAT_VERSION}. "
            f"Upgrade moekit, or set {PATH_VARIABLE} to another file."
        )
    try:
        return dict(_parse(entry, version) for entry in content["entries"])
    except (KeyError, TypeError) as error:
        raise Damaged(f"{file} has a damaged entry ({type(error).__name__}: {one_line(error)}).") from None


def _parse(entry: dict[str, Any], version: int) -> tuple[Key, Entry]:
    key = _typed(Key(*(entry[name] for name in Key._fields)))
    fastest = _parse_tiling(entry["tiles"], version)
    portable = _parse_tiling(entry["portable_tiles"], version) if fastest.on_hopper() else fastest
    return key, Entry(fastest, portable)


def _parse_tiling(tiles: dict[str, Any], version: int) -> Tiling:
    return Tiling(*(_parse_tile(gemm, {**tiles[gemm]}, version) for gemm in Tiling._fields))


def _parse_tile(gemm: str, fields: dict[str, Any], version: int) -> AnyTile:
    """Version 1 had persistent forms of the portable kernels. Such a tile becomes the nearest that is still offered."""
    if version == 1 and fields.pop("persistent", False):
        return Tile(128, 64, 64, 8, 4, HALF_AN_SM) if gemm == "down_backward" else Tile(128, 256, 64, 8, 4)
    return _typed(HopperTile(**fields) if "pingpong" in fields else Tile(**fields))


def _typed(record: Any) -> Any:
    for name, kind in type(record).__annotations__.items():
        if type(getattr(record, name)) is not kind:
            raise TypeError(f"{name} is {getattr(record, name)!r}")
    return record


def as_text(entries: dict[Key, Entry]) -> str:
    listed = [
        key._asdict()
        | {"tiles": _as_fields(fastest)}
        | ({"portable_tiles": _as_fields(portable)} if fastest != portable else {})
        for key, (fastest, portable) in entries.items()
    ]
    return json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, "entries": listed}, indent=1) + "\n"


def _as_fields(tiling: Tiling) -> dict[str, dict[str, Any]]:
    return {gemm: tile._asdict() for gemm, tile in tiling._asdict().items()}


def find(key: Key, device: torch.device, dtype: torch.dtype) -> Entry | None:
    """The entry for this card and shape whose rows per expert are nearest, within a factor of two."""
    file = path()
    entries = read_once(file)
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
    return any(tiling in entry for entry in read_once(path()).values())


def is_offered(entry: Entry, device: torch.device, dtype: torch.dtype) -> bool:
    """Only candidates are known to compute the right thing."""
    for tiling in entry:
        tiles = tiling._asdict()
        known = all(tile in all_candidates(architecture(device), dtype, gemm) for gemm, tile in tiles.items())
        if not known or len({tiles[gemm].rows for gemm in ROW_GEMMS}) > 1:
            return False
    return not entry.portable.on_hopper()


@chosen_once
def read_once(file: Path) -> dict[Key, Entry]:
    try:
        return read(file)
    except RunError as error:
        _warn_once(f"{error} {_TUNE_AGAIN}" if isinstance(error, Damaged) else str(error))
        return {}


@chosen_once
def _warn_once(problem: str) -> None:
    warnings.warn(f"{problem} Until then moekit will use its default tiles.", stacklevel=1)
