"""What goes with the weights into a Hugging Face folder: the tokenizer, the special tokens' ids, the generation config.

A training job's checkpoints hold at most the tokenizer. But their arguments name the model that the job started from.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from moekit.checkpoint.files.folders import CONFIG_FILE, KEPT, TRACKER, locate, side_files
from moekit.checkpoint.model.view import Checkpoint
from moekit.io.messages import RunError
from moekit.io.text_files import read_json_object

Files = dict[str, Path]  # by their names in the new folder

GENERATION_FILE = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SAVED_TOKENIZER = "tokenizer/"  # in an iteration's folder, where Megatron, Bridge and `moekit train` save theirs
VOCABULARIES = ("tokenizer.json", "tokenizer.model*", "tekken.json", "vocab.*")
_TOKENIZER = (
    *(*VOCABULARIES, TOKENIZER_CONFIG, "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
COMPANIONS = (*_TOKENIZER, GENERATION_FILE, "LICEN[CS]E*", "NOTICE*", "Notice*", "USE_POLICY*")
TOKENIZER_CODE = ("tokenization*.py", "tiktoken.model")  # which is copied, and never run
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class Companions(NamedTuple):
    files: Files
    config: Path | None  # the config.json that the model was converted from
    token_ids: dict[str, Any]  # the original model's
    changed_ids: dict[str, Any]  # those that the job's tokenizer or --arg gives instead
    vocab_size: int  # of the job's tokenizer, or 0
    notes: list[str]


def companions_of(checkpoint: Checkpoint, original: Path | None, read: Callable[[Path], Checkpoint]) -> Companions:
    """`original` is the user's word on where the model came from. `read` opens an earlier job's checkpoint."""
    job = _job_settings(checkpoint)
    own = _under(checkpoint.side_files, KEPT)
    named_tokenizer = None if own or original else _as_folder(job.get("tokenizer_model"))
    origin = original or (None if own else _first_model(checkpoint, read) or named_tokenizer)
    files = _files_of(origin) if origin else own
    if original and not files:
        raise RunError(f"--original {original} has no {CONFIG_FILE} and no tokenizer. Name the model's folder.")
    notes = [f"The tokenizer and the special tokens follow {origin}, unless the job had others."] if origin else []

    original_ids, _ = _read_tokenizer(files)
    token_ids = original_ids | _ids_in(files.get(GENERATION_FILE)) | _ids_in(files.get(CONFIG_FILE))
    config = files.pop(CONFIG_FILE, None)
    changed = {}
    vocab_size = 0
    if TOKENIZER_CONFIG not in own and (tokenizer := _jobs_tokenizer(checkpoint, named_tokenizer)):
        files = {name: path for name, path in files.items() if not _matches(name, _TOKENIZER)} | tokenizer
        jobs_ids, vocab_size = _read_tokenizer(tokenizer)
        for name, token in jobs_ids.items():
            if token not in (original_ids.get(name), *_as_list(token_ids.get(name))):
                changed[name] = token
    changed |= _given_ids(checkpoint.args)

    if not config and "eos_token_id" not in token_ids | changed and TOKENIZER_CONFIG not in files:
        if (kind := job.get("tokenizer_type")) not in (None, "NullTokenizer"):
            raise RunError(
                f"The job had a {kind} whose special tokens cannot be found, so the model would never stop generating. "
                "Name the folder of the model that it started from, or of its tokenizer, as --original FOLDER. "
                "Or pass --arg eos_token_id=N."
            )
        notes.append("The checkpoint names no special tokens. --original FOLDER or --arg eos_token_id=N gives them.")
    if not any(_matches(name, VOCABULARIES + TOKENIZER_CODE) for name in files):
        notes.append("There is no tokenizer to copy.")
    if not config and (start := job.get("pretrained_checkpoint")) and GENERATION_FILE not in files:
        notes.append(f"No {GENERATION_FILE} was found from {start}. --original FOLDER copies one.")
    is_converted = config is not None and (origin is None or config.parent.name + "/" == KEPT)
    return Companions(files, config if is_converted else None, token_ids, changed, vocab_size, notes)


def _job_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Bridge has them only in run_config.yaml."""
    sections = ((checkpoint.run_config or {}).get(name) for name in ("checkpoint", "tokenizer"))
    return {name: each for own in sections if isinstance(own, dict) for name, each in own.items()} | checkpoint.args


def _first_model(checkpoint: Checkpoint, read: Callable[[Path], Checkpoint]) -> Path | None:
    """The Hugging Face model, converted or not, with which a chain of jobs began."""
    seen = {checkpoint.folder.resolve(), checkpoint.folder.resolve().parent}
    waiting = [checkpoint]
    while waiting:
        job = _job_settings(waiting.pop())
        for path in filter(None, (_as_folder(job.get(name)) for name in ("pretrained_checkpoint", "load"))):
            if path.resolve() in seen:
                continue
            seen.add(path.resolve())
            try:
                if not (config := _files_of(path).get(CONFIG_FILE)):
                    waiting.append(read(path))
                elif read_json_object(config).get("hidden_size") == checkpoint.args.get("hidden_size"):
                    return path
            except RunError:  # since the job ran, the folder has been emptied or put to another use
                continue
    return None


def _as_folder(name: object) -> Path | None:
    """A saved path may be another machine's, or a name on the hub."""
    return Path(name) if isinstance(name, str) and name and os.path.isdir(name) else None


def _files_of(model: Path) -> Files:
    """All that a converted checkpoint has kept, or those of another folder that are known to belong to a model."""
    if (model / TRACKER).exists():
        model = locate(model).folder
    if (model / KEPT).is_dir():
        return side_files(model / KEPT, lambda name: False)
    paths = (path for pattern in (CONFIG_FILE, *COMPANIONS, *TOKENIZER_CODE) for path in model.glob(pattern))
    return {path.relative_to(model).as_posix(): path for path in paths if path.is_file()}


def _jobs_tokenizer(checkpoint: Checkpoint, named: Path | None) -> Files:
    """Only one of transformers': Megatron saves other kinds too, and calls tiktoken's file tokenizer.json."""
    for files in (_under(checkpoint.side_files, SAVED_TOKENIZER), _files_of(named) if named else {}):
        if TOKENIZER_CONFIG in files:
            return {name: path for name, path in files.items() if _matches(name, _TOKENIZER + TOKENIZER_CODE)}
    return {}


def _read_tokenizer(files: Files) -> tuple[dict[str, int], int]:
    """Its special tokens' ids, and how many rows its vocabulary needs."""

    def fields(name: str) -> dict[str, Any]:
        return read_json_object(files[name]) if name in files else {}

    if TOKENIZER_CONFIG not in files:
        return {}, 0
    settings = fields("special_tokens_map.json") | fields(TOKENIZER_CONFIG)
    try:
        whole = fields("tokenizer.json")
        vocabulary = whole.get("model", {}).get("vocab") or fields("vocab.json")
        if isinstance(vocabulary, list):  # a Unigram model's pieces, each with its score
            vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
        vocabulary |= fields("added_tokens.json")
        vocabulary |= {each["content"]: int(key) for key, each in settings.get("added_tokens_decoder", {}).items()}
        vocabulary |= {each["content"]: each["id"] for each in whole.get("added_tokens", ())}
        tokens = {name: settings.get(name.removesuffix("_id")) for name in TOKEN_IDS}
        texts: dict[str, Any] = {
            name: each["content"] if isinstance(each, dict) else each for name, each in tokens.items()
        }
        ids = {name: int(vocabulary[text]) for name, text in texts.items() if text in vocabulary}
        return ids, max(map(int, vocabulary.values()), default=-1) + 1
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RunError(f"The tokenizer in {files[TOKENIZER_CONFIG].parent} is damaged ({error!r}).") from None


def _ids_in(path: Path | None) -> dict[str, Any]:
    fields = read_json_object(path) if path else {}
    return {name: each for name, each in fields.items() if name.endswith("_token_id") and each is not None}


def _given_ids(args: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: args[name] for name in TOKEN_IDS if name in args}
    for name, value in given.items():
        if value is not None and not all(type(each) is int and each >= 0 for each in _as_list(value)):
            raise RunError(f"{name} is {value!r}, but should be a token's id, a list of them, or none.")
    return given


def _as_list(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [ids]


def _under(files: Mapping[str, Path], folder: str) -> Files:
    return {name.removeprefix(folder): path for name, path in files.items() if name.startswith(folder)}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
