"""Marker files in a checkpoint's folder, which record what Megatron's own files do not."""

import json
import re
import uuid
from pathlib import Path
from typing import NamedTuple

import torch

from moekit.io.messages import as_value_error
from moekit.io.text_files import read_json_object

_VERSION = 1
CHECKPOINT_NAME = re.compile(r"iter_\d+|release")


class Mark(NamedTuple):
    format: str

    def path(self, folder: Path) -> Path:
        return folder / f"{self.format}.json"

    @as_value_error()
    def is_on(self, folder: Path) -> bool:
        path = self.path(folder)
        if not path.exists():
            return False
        if (version := read_json_object(path).get("format_version")) != _VERSION:
            raise ValueError(f"{path} has format version {version}, and this moekit reads {_VERSION}.")
        return True

    def put_on(self, folder: Path) -> None:
        """Several ranks may do so at once."""
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{self.format}.{uuid.uuid4().hex}"
        draft.write_text(json.dumps({"format": self.format, "format_version": _VERSION}) + "\n")
        draft.replace(self.path(folder))


REHEARSAL = Mark("moekit-rehearsal")  # on what a run on the CPU has saved


def is_in_object_store(path: object) -> bool:
    return "://" in str(path)


def checkpoint_around(path: str | Path) -> Path | None:
    """The iteration's folder, from the name of that folder or of a rank's file in it."""
    nearest = [Path(path), *Path(path).parents][:3]
    return next((each for each in nearest if CHECKPOINT_NAME.fullmatch(each.name)), None)


def refuse_on_gpu(checkpoint: str | Path) -> None:
    path = Path(checkpoint)
    if torch.cuda.device_count() and REHEARSAL.is_on(path):
        raise ValueError(
            f"A rehearsal on the CPU saved {path}, and a GPU job neither loads that nor saves beside it. "
            f"Use another folder, or delete what the rehearsal saved. If you do want it, delete {REHEARSAL.path(path)}."
        )
