"""Text and JSON from a file, however it was saved."""

import json
import os
import re
from pathlib import Path
from typing import Any

from moekit.io.messages import RunError

MAX_BYTES = 512 * 2**20  # a file is decoded in memory

_NOT_IN_TEXT = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # control characters, but for a terminal's own


class TooLarge(RunError):
    """The file is over the size limit."""


class NotText(RunError):
    """The file is binary, or in another encoding than it was read in."""


def read_text(path: Path, encoding: str | None = None, max_bytes: int = MAX_BYTES) -> str:
    """A file's text, with no byte order mark and with every line ending as "\\n"."""
    try:
        too_large = path.stat().st_size > max_bytes
        with path.open("rb") as file:
            raw = b"" if too_large else file.read(max_bytes + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}.") from None
    if too_large or len(raw) > max_bytes:
        raise TooLarge(f"{path} is over the limit of {max_bytes // 2**20} MiB for a text file.")

    encoding = encoding or json.detect_encoding(raw)
    try:
        opening = raw[: 2**16].decode(encoding, "replace")
        if len(_NOT_IN_TEXT.findall(opening)) > len(opening) / 100 + 1:
            raise NotText(f"{path} is binary, not text. Unpack it if it is compressed.")
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = unix_lines(error.object[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise NotText(
            f"{path}, line {line}: byte {error.object[error.start]:#04x} is not valid {encoding.removesuffix('-sig')}. "
            "The file is binary, or in another encoding."
        ) from None
    except (LookupError, UnicodeError):
        raise RunError(f"--encoding {encoding} is not an encoding of text files that Python knows.") from None
    # Marks also turn up at the start of a line, where files were joined. Some exports leave a stray NUL,
    # and DOS ended a file with Ctrl-Z.
    return unix_lines(text.replace("\0", "")).lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path, 1)
    if not isinstance(value, dict):
        raise RunError(f"{path} should hold a JSON object, but holds {json.dumps(value)[:40]}.")
    return value


def parse_json(text: str, path: Path, first_line: int) -> object:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise RunError(f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg}).") from None
    except (ValueError, RecursionError) as error:
        raise RunError(f"{path}, line {first_line}: cannot read this JSON ({error}).") from None


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_whole(path: Path, text: str) -> None:
    """A reader finds the old text or the new, whenever the writer dies."""
    draft = path.with_name(f"{path.name}.new")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
