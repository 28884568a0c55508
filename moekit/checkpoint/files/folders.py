"""Finding a checkpoint's folder and format, and the files that lie beside its tensors."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from moekit.checkpoint.files.dcp import INDEX
from moekit.checkpoint.model.view import Format
from moekit.io.messages import RunError
from moekit.io.text_files import read_text

TRACKER = "latest_checkpointed_iteration.txt"
CONFIG_FILE = "config.json"
RUN_CONFIG = "run_config.yaml"
KEPT = "huggingface/"  # where a converted checkpoint keeps the config and the tokenizer, for the way back
UNFINISHED = "moekit-unfinished.json"  # in a target whose ranks are written by several runs
_LEFTOVER = re.compile(r"\.[\w.]+\.partial-")  # of such a run that was killed


class Found(NamedTuple):
    folder: Path
    format: Format
    iteration: int | None  # as the tracker or the folder's name has it


def locate(path: Path) -> Found:
    """`path` is a checkpoint's root or one iteration's folder."""
    if not path.is_dir():
        cause = "it is a file. Name the folder" if path.exists() else "there is no such folder"
        raise RunError(f"{path} is no Megatron checkpoint or Hugging Face model: {cause}.")
    folder = path
    if (path / TRACKER).exists():
        folder = path / iteration_folder(_read_tracker(path / TRACKER))
        if not folder.is_dir():
            raise RunError(f"{folder} is missing, though {TRACKER} names it.")
    elif (path / UNFINISHED).exists():
        raise RunError(f"{path} is unfinished: some of its ranks are still to be written with --only-ranks.")
    named = re.fullmatch(r"iter_(\d{1,18})", folder.absolute().name)
    return Found(folder, _format(folder), int(named[1]) if named else None)


def iteration_folder(iteration: int | None) -> str:
    return "release" if iteration is None else f"iter_{iteration:07d}"


def side_files(folder: Path, is_own: Callable[[str], bool]) -> dict[str, Path]:
    """All but the format's own files, and those that describe the source's bytes or layout."""
    start = len(os.path.join(folder, ""))
    names = sorted(os.path.join(parent, file)[start:] for parent, _, files in os.walk(folder) for file in files)
    names = [name for name in names if not (is_own(name) or _LEFTOVER.match(name))]
    return {name: folder / name for name in names if name not in (RUN_CONFIG, "integrity.json")}


def _read_tracker(path: Path) -> int | None:
    text = read_text(path, max_bytes=2**20).strip()
    if text != "release" and not re.fullmatch(r"[0-9]{1,18}", text):
        raise RunError(f"{path} should hold an iteration's number or the word release, but holds {text[:40]!r}.")
    return None if text == "release" else int(text)


def _format(folder: Path) -> Format:
    if (folder / INDEX).exists() or any(folder.glob("*.distcp")):
        return "torch_dist"
    if any(folder.glob("mp_rank_*")):
        return "torch"
    if (folder / CONFIG_FILE).exists():
        return "hf"
    if iterations := sorted(folder.glob("iter_*")):
        raise RunError(f"{folder} has no {TRACKER}. If {iterations[-1].name} in it is whole, name that folder.")
    raise RunError(f"{folder} is no checkpoint: it has no {TRACKER}, mp_rank_* folders, {INDEX} or config.json.")
