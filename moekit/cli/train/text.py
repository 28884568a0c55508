"""From a text or JSON Lines file, however it was saved, to documents, and from those to token ids and back."""

import ast
import json
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moekit.io.messages import RunError, quietly
from moekit.io.text_files import NotText, TooLarge, parse_json, read_text, unix_lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PIECE_LENGTH = 2**18  # characters per call to a Hugging Face tokenizer, which needs far more memory than the text


def stdlib_documents() -> Iterator[str]:
    """The documentation strings of the standard library's top-level modules: text that every machine has."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError):
            continue
        for node in _definitions(tree):
            if text := ast.get_docstring(node):
                yield _tidy(text)


def _definitions(node: ast.Module | ast.ClassDef) -> Iterator[ast.Module | ast.ClassDef | ast.FunctionDef]:
    yield node
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from _definitions(child)
        elif isinstance(child, ast.FunctionDef):
            yield child


def read_documents(path: Path, text_key: str = "text", encoding: str | None = None) -> list[str]:
    """One document per JSON record, or the whole file if it is plain text. None of them is blank."""
    try:
        text = read_text(path, encoding)
    except TooLarge as error:
        raise RunError(f"{error} Training data may be of any size as a Megatron .bin/.idx pair.") from None
    except NotText as error:
        raise RunError(f"{error} Name another encoding with --encoding, such as cp1252 or utf-16-le.") from None
    if _holds_json(path, text):
        documents = [_record_text(record, text_key, f"{path}, {place}") for place, record in _records(path, text)]
    else:
        documents = [text]
    documents = [_tidy(document) for document in documents if document.strip()]
    if not documents:
        raise RunError(f"{path} is empty: it holds no text.")
    return documents


def _holds_json(path: Path, text: str) -> bool:
    """By the suffix, or else by whether the first line is a JSON object."""
    if path.suffix.lower() in _JSON_SUFFIXES:
        return True
    first_line = re.match(r"\s*(\{.*)", text)
    try:
        return first_line is not None and isinstance(json.loads(first_line[1]), dict)
    except (ValueError, RecursionError):
        return False


def _records(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """Each JSON record, after the words that say where it is. One JSON array of records serves too."""
    if re.match(r"\s*(\[|\{ *\n)", text):  # one value over many lines
        whole = parse_json(text, path, 1)
        records = whole if isinstance(whole, list) else [whole]
        yield from ((f"record {number}", record) for number, record in enumerate(records, 1))
        return
    for number, line in enumerate(text.split("\n"), 1):  # `splitlines` would also split inside strings
        if line.strip():
            yield f"line {number}", parse_json(line, path, number)


def _record_text(record: object, key: str, where: str) -> str:
    text = record
    if isinstance(record, dict):
        if key not in record:
            keys = ", ".join(map(repr, list(record)[:8])) or "none"
            raise RunError(f"{where}: the record has no {key!r}. Choose among its keys ({keys}) with --text-key.")
        text = "" if record[key] is None else record[key]  # how data frames export an empty cell
    if not isinstance(text, str):
        raise RunError(f"{where}: expected a string under {key!r}, but found {json.dumps(text)[:40]}.")
    # JSON can spell half a surrogate pair, which no encoding can hold.
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _tidy(document: str) -> str:
    """Without the blank lines around it, which depend on the editor."""
    return re.sub(r"\A\s*\n", "", unix_lines(document)).rstrip()


class ByteTokenizer:
    """UTF-8 bytes, and one more id for the end of a document."""

    vocab_size = 257
    end_id = 256

    def encode(self, document: str) -> Iterator[np.ndarray]:
        """The document's ids and then its end mark, in pieces."""
        yield np.frombuffer(document.encode(), dtype=np.uint8)
        yield np.array([self.end_id])

    def decode(self, ids: list[int]) -> str:
        return b"".join(bytes([i]) if i < self.end_id else b"\n\n" for i in ids).decode(errors="replace")


class HuggingFaceTokenizer:
    def __init__(self, name: str) -> None:
        if name.startswith((".", "/", "~")) and not Path(name).is_dir():
            raise RunError(f"--tokenizer {name} is not a folder.")
        with quietly():
            try:
                from transformers import AutoTokenizer
            except ImportError:
                raise RunError("--tokenizer needs transformers. In moekit's folder: pip install '.[hf]'") from None
            try:
                self._inner = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            except Exception as error:  # the hub, the file formats and the converters each have their own
                reason = str(error).strip().partition("\n")[0]
                raise RunError(f"Cannot load --tokenizer {name}: {reason}") from None
        self.vocab_size = max(self._inner.get_vocab().values(), default=0) + 1
        if self.vocab_size <= len(self._inner.all_special_ids):
            raise RunError(f"Cannot load --tokenizer {name}: it has no vocabulary.")
        ends = (self._inner.eos_token_id, self._inner.sep_token_id)
        self.end_id = next((i for i in ends if i is not None), None)

    def encode(self, document: str) -> Iterator[np.ndarray]:
        """The document's ids and then its end mark, if the tokenizer has one, in pieces."""
        start = 0
        while start < len(document):
            end = start + PIECE_LENGTH
            if end < len(document) and (space := document.rfind(" ", start + 1, end)) > 0:
                end = space  # between words, where tokenizers split anyway
            # A document that mentions "<|endoftext|>" means those characters.
            piece = document[start:end]
            yield np.array(
                self._inner.encode(piece, add_special_tokens=False, split_special_tokens=True, verbose=False)
            )
            start = end
        if self.end_id is not None:
            yield np.array([self.end_id])

    def decode(self, ids: list[int]) -> str:
        return self._inner.decode([i for i in ids if i < self.vocab_size])

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)


Tokenizer = ByteTokenizer | HuggingFaceTokenizer


def load_tokenizer(name: str | None) -> Tokenizer:
    return ByteTokenizer() if name is None else HuggingFaceTokenizer(name)
