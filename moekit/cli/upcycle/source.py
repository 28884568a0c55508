"""The dense model's folder: the user's own, or the hub's cache."""

import glob
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from moekit.checkpoint.companions import COMPANIONS
from moekit.checkpoint.folders import CONFIG_FILE
from moekit.checkpoint.reader import INDEX_FILE, SINGLE_FILE, read_index
from moekit.io.messages import RunError

_ADAPTER_FILE = "adapter_config.json"


def fetch_config(model: str) -> Path:
    """The folder, with no weights downloaded yet, so that a refusal comes before gigabytes do."""
    if Path(model).is_file():
        raise RunError(f"{model} is a file. Name the model's folder, which holds its {CONFIG_FILE}.")
    folder = Path(model) if Path(model).is_dir() else _download(model, [CONFIG_FILE, _ADAPTER_FILE])
    if (folder / _ADAPTER_FILE).exists():
        raise RunError(f"{model} holds a PEFT adapter ({_ADAPTER_FILE}). Merge that into the weights first.")
    if not (folder / CONFIG_FILE).exists():
        raise RunError(f"{model} has no {CONFIG_FILE}, so it is not a transformers checkpoint.")
    return folder


def fetch_rest(model: str, folder: Path) -> None:
    """Download into `folder` only what is read: a repository often has its weights in several formats."""
    if Path(model).is_dir():
        return
    commit = folder.name
    _download(model, [SINGLE_FILE, INDEX_FILE, *COMPANIONS], commit)
    if not (folder / SINGLE_FILE).exists() and (folder / INDEX_FILE).exists():
        _download(model, map(glob.escape, read_index(folder)), commit)


def _download(model: str, patterns: Iterable[str], commit: str | None = None) -> Path:
    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns), revision=commit))
    except HFValidationError:
        raise RunError(f"There is no folder {model}, and that is not a name on the hub either.") from None
    except Exception as error:  # the hub, its HTTP library and its storage each have their own
        raise RunError(f"There is no folder {model}, and fetching it from the hub failed: {error}") from None
