"""The files that travel with the weights: tokenizer, chat templates, generation config and licence."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig

from moekit.io.messages import RunError
from moekit.io.text_files import read_json_object

_VOCABULARIES = ("tokenizer.json", "tokenizer.model*", "tekken.json", "vocab.*")
COMPANIONS = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "generation_config.json"),
    *("LICEN[CS]E*", "NOTICE*", "Notice*", "USE_POLICY*"),
)
_SAMPLE = "It's  1234.5,\n\n1. Café 你好 f(x):\n\t    y"  # what tokenizers of one vocabulary disagree on


def find_companions(folder: Path) -> list[Path]:
    settings = folder / "tokenizer_config.json"
    if settings.exists() and read_json_object(settings).get("auto_map"):
        raise RunError(f"{settings} has auto_map: the tokenizer brings code of its own, which is never run or copied.")
    return [path for pattern in COMPANIONS for path in folder.glob(pattern) if not path.is_dir()]


def copy_companions(paths: list[Path], source: Path, folder: Path) -> None:
    for path in paths:
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def settle_tokenizer(folder: Path, dense: PreTrainedConfig) -> Iterator[str]:
    """transformers picks a tokenizer's class by the model's family too, so equal files may not give equal tokens.
    Yields what the user should know of the one in `folder`."""
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        yield "The model has no tokenizer, so neither has the result."
        return
    try:
        before = AutoTokenizer.from_pretrained(folder, config=dense, trust_remote_code=False)
        if not (folder / "tokenizer.json").exists():  # under Mixtral, vocab.json and merges.txt are not enough
            (folder / "tokenizer.json").write_text(before.backend_tokenizer.to_str(), encoding="utf-8")
        after = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except OSError:
        raise
    except Exception as error:  # the file formats and their converters each have their own
        yield f"The tokenizer's files are copied, but transformers cannot load them here: {error}"
        return
    if before.encode(_SAMPLE) != after.encode(_SAMPLE):
        yield (
            f"transformers loads the same tokenizer files as {type(after).__name__} for the MoE and as "
            f"{type(before).__name__} for the dense model, and these split some text differently."
        )
