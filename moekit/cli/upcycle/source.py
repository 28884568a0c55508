"""The dense model's folder, and the files that travel with its weights: tokenizer, generation config and licence."""

import copy
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from moekit.checkpoint.files.folders import CONFIG_FILE
from moekit.checkpoint.formats.hf_companions import COMPANIONS, TOKENIZER_CONFIG, VOCABULARIES
from moekit.checkpoint.formats.hub import download, download_weights
from moekit.io.messages import RunError
from moekit.io.text_files import read_json_object

_ADAPTER_FILE = "adapter_config.json"
_CLASS_DEFAULTS = ("padding_side", "truncation_side", "model_input_names")


def fetch_config(model: str) -> Path:
    """The folder, with no weights downloaded yet, so that a refusal comes before gigabytes do."""
    if Path(model).is_file():
        raise RunError(f"{model} is a file. Name the model's folder, which holds its {CONFIG_FILE}.")
    folder = Path(model) if Path(model).is_dir() else download(model, [CONFIG_FILE, _ADAPTER_FILE])
    if (folder / _ADAPTER_FILE).exists():
        raise RunError(f"{model} holds a PEFT adapter ({_ADAPTER_FILE}). Merge that into the weights first.")
    if not (folder / CONFIG_FILE).exists():
        raise RunError(f"{model} has no {CONFIG_FILE}, so it is not a transformers checkpoint.")
    return folder


def fetch_rest(model: str, folder: Path) -> None:
    """Download into `folder` only what is read: a repository often has its weights in several formats."""
    if Path(model).is_dir():
        return
    download(model, COMPANIONS, folder.name)
    download_weights(model, folder)


def find_companions(folder: Path) -> list[Path]:
    settings = folder / TOKENIZER_CONFIG
    if settings.exists() and read_json_object(settings).get("auto_map"):
        raise RunError(f"{settings} has auto_map: the tokenizer brings code of its own, which is never run or copied.")
    return [path for pattern in COMPANIONS for path in folder.glob(pattern) if not path.is_dir()]


def copy_companions(paths: list[Path], source: Path, folder: Path) -> None:
    for path in paths:
        target = folder / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def settle_tokenizer(folder: Path, dense: PreTrainedConfig, model: str) -> Iterator[str]:
    """Make the tokenizer in `folder` give the dense model's tokens. Yields what the user should know of it.

    Equal files are not enough. transformers picks a tokenizer's class by the model's family and name too, and a class
    may apply rules of its own in place of those in tokenizer.json. Such rules are written into the files.
    """
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARIES):
        yield "The model has no tokenizer, so neither has the result."
        return
    dense = copy.copy(dense)
    dense.name_or_path = model
    try:
        before = AutoTokenizer.from_pretrained(folder, config=dense, trust_remote_code=False)
    except OSError:
        raise
    except Exception as error:  # the file formats and their converters each have their own
        yield f"The tokenizer's files are copied, but transformers cannot load them here: {error}"
        return
    wanted = _behaviour(before)
    if (folder / "tokenizer.json").exists() and _behaviour(_load(folder)) == wanted:
        return
    before.init_kwargs |= {name: getattr(before, name) for name in _CLASS_DEFAULTS}
    before.save_pretrained(folder)
    found = _behaviour(_load(folder))
    if differing := [name for name in wanted if found[name] != wanted[name]]:
        raise RunError(f"Under the MoE's family, transformers gives the tokenizer another {' and '.join(differing)}.")
    yield f"The tokenizer is saved anew, with the rules that {type(before).__name__} applies for the dense model."


def _load(folder: Path) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """All that decides which tokens a text or a batch gets."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else type(tokenizer)
    return {"set of rules": rules} | {
        name: getattr(tokenizer, name) for name in (*_CLASS_DEFAULTS, "special_tokens_map")
    }
