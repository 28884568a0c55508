"""Documents from a text or JSON Lines file, however it was saved."""

import ast
import codecs
import json
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from moekit.messages import RunError

MAX_BYTES = 512 * 2**20  # a file is decoded in memory

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_BYTE_ORDER_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_IN_TEXT = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # control characters, but for a terminal's own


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
    text = read_text(path, encoding)
    if _holds_json(path, text):
        documents = [_record_text(record, text_key, f"{path}, {place}") for place, record in _records(path, text)]
    else:
        documents = [text]
    documents = [_tidy(document) for document in documents if document.strip()]
    if not documents:
        raise RunError(f"{path} is empty: it holds no text.")
    return documents


def read_text(path: Path, encoding: str | None = None, max_bytes: int = MAX_BYTES) -> str:
    """A file's text, with no byte order mark and with every line ending as "\\n"."""
    try:
        too_large = path.stat().st_size > max_bytes
        with path.open("rb") as file:
            raw = b"" if too_large else file.read(max_bytes + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}.") from None
    if too_large or len(raw) > max_bytes:
        raise RunError(
            f"{path} is over the limit of {max_bytes // 2**20} MiB for a text file. "
            "Training data may be of any size as a Megatron .bin/.idx pair."
        )

    encoding = encoding or _guess_encoding(raw)
    try:
        opening = raw[: 2**16].decode(encoding, "replace")
        if len(_NOT_IN_TEXT.findall(opening)) > len(opening) / 100 + 1:
            raise RunError(f"{path} is binary, not text. Unpack it if it is compressed, or name its --encoding.")
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unix_lines(raw[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise RunError(
            f"{path}, line {line}: byte {raw[error.start]:#04x} is not valid {encoding}. The file is binary, "
            "or in another encoding: name that with --encoding, such as cp1252 or utf-16-le."
        ) from None
    except (LookupError, UnicodeError):
        raise RunError(f"--encoding {encoding} is not an encoding of text files that Python knows.") from None
    # Marks also turn up at the start of a line, where files were joined. Some exports leave a stray NUL,
    # and DOS ended a file with Ctrl-Z.
    return _unix_lines(text.replace("\0", "")).lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _guess_encoding(raw: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if raw.startswith(mark):
            return encoding
    # UTF-16 without a mark: spaces, digits and Latin letters put a zero in every other byte.
    even, odd = raw[:4096:2].count(0), raw[1:4096:2].count(0)
    if max(even, odd) > 8 * min(even, odd) + len(raw[:4096]) // 40 and len(raw) % 2 == 0:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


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


def parse_json(text: str, path: Path, first_line: int) -> object:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise RunError(f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg}).") from None
    except (ValueError, RecursionError) as error:
        raise RunError(f"{path}, line {first_line}: cannot read this JSON ({error}).") from None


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
    return re.sub(r"\A\s*\n", "", _unix_lines(document)).rstrip()


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
