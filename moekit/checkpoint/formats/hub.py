"""Models by their names on the Hugging Face hub. Only what is read is fetched, and not other formats of weights."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from moekit.checkpoint.files.folders import CONFIG_FILE
from moekit.checkpoint.files.safetensors import INDEX_FILE, SINGLE_FILE, read_index
from moekit.checkpoint.formats.hf_companions import COMPANIONS, TOKENIZER_CODE
from moekit.checkpoint.formats.hf_config import Config, read_config
from moekit.io.messages import RunError
from moekit.io.text_files import read_json_object

_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)


def as_folder(place: str | os.PathLike[str], with_weights: bool = True) -> Path:
    """OWNER/MODEL is a name on the hub, unless OWNER is here: a mistyped path is not sent anywhere."""
    name = os.fspath(place)
    if not (match := _NAME.fullmatch(name)) or os.path.lexists(match[1]):
        return Path(place)
    folder = download(name, [CONFIG_FILE, *COMPANIONS, *TOKENIZER_CODE])
    if with_weights:
        config_in(folder, name)  # so that a refusal comes before gigabytes do
        download_weights(name, folder)
    return folder


def config_in(folder: Path, label: object) -> Config:
    if not (folder / CONFIG_FILE).exists():
        raise RunError(f"{label} has no {CONFIG_FILE}, so it is not a transformers model.")
    return read_config(read_json_object(folder / CONFIG_FILE), label)


def download_weights(name: str, folder: Path) -> None:
    """Into `folder`, which `download` gave, and from the same commit."""
    download(name, [SINGLE_FILE, INDEX_FILE], folder.name)
    if not (folder / SINGLE_FILE).exists() and (folder / INDEX_FILE).exists():
        download(name, map(glob.escape, read_index(folder)), folder.name)


def download(name: str, patterns: Iterable[str], revision: str | None = None, **options: Any) -> Path:
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import HFValidationError
    except ImportError:
        raise RunError(f"There is no folder {name}. To fetch it from the hub, install huggingface_hub.") from None
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), revision=revision, **options))
    except HFValidationError:
        raise RunError(f"There is no folder {name}, and that is not a name on the hub either.") from None
    except Exception as error:  # the hub, its HTTP library and its storage each have their own
        raise RunError(f"There is no folder {name}, and fetching it from the hub failed: {error}") from None
