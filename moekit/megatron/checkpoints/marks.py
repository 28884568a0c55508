"""A small file in a folder, which says what Megatron's own files there cannot."""

import json
import uuid
from pathlib import Path
from typing import NamedTuple

from moekit.io.messages import as_value_error
from moekit.io.text_files import read_json_object

_VERSION = 1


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


def is_in_object_store(path: object) -> bool:
    return "://" in str(path)
