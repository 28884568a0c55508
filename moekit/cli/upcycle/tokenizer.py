"""The dense model's tokenizer, under the MoE's family."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from moekit.checkpoint.formats.hf_companions import TOKENIZER_CONFIG, VOCABULARIES
from moekit.io.messages import RunError
from moekit.io.text_files import read_json_object

_CLASS_DEFAULTS = ("padding_side", "truncation_side", "model_input_names")


def check_no_tokenizer_code(folder: Path) -> None:
    settings = folder / TOKENIZER_CONFIG
    if settings.exists() and read_json_object(settings).get("auto_map"):
        raise RunError(f"{settings} has auto_map: the tokenizer brings code of its own, which is never run or copied.")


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
    load = partial(AutoTokenizer.from_pretrained, folder, trust_remote_code=False)
    if (folder / "tokenizer.json").exists() and _behaviour(load()) == wanted:
        return
    before.init_kwargs |= {name: getattr(before, name) for name in _CLASS_DEFAULTS}
    before.save_pretrained(folder)
    found = _behaviour(load())
    if differing := [name for name in wanted if found[name] != wanted[name]]:
        raise RunError(f"Under the MoE's family, transformers gives the tokenizer another {' and '.join(differing)}.")
    yield f"The tokenizer is saved anew, with the rules that {type(before).__name__} applies for the dense model."


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """All that decides which tokens a text or a batch gets."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else type(tokenizer)
    return {"set of rules": rules} | {
        name: getattr(tokenizer, name) for name in (*_CLASS_DEFAULTS, "special_tokens_map")
    }
