import codecs
import gzip
import json
import random

import pytest

from moekit.cli.train.text import read_documents, stdlib_documents
from moekit.io.messages import RunError, printable
from moekit.io.text_files import MAX_BYTES

TEXT = "Première ligne, 一行目.\n\n  Indented, with \u2028 and 🙂.\nLast."
DOCUMENTS = ["one\ntwo", "é \u2028 \x85 🙂", "three"]
JSON_LINES = "\n".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in DOCUMENTS)

WAYS_TO_SAVE = {
    "clean": lambda text: f"{text}\n".encode(),
    "no last newline": lambda text: text.encode(),
    "blank lines around": lambda text: f"\n \n{text}\n\n\n".encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: f"{text}\n".replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "stray nul": lambda text: f"{text}\0\n".encode(),
    "ctrl-z": lambda text: f"{text}\n\x1a".encode(),
    "notepad's unicode": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-le, no mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32-le, no mark": lambda text: text.encode("utf-32-le"),
}


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content)
    return read_documents(tmp_path / name, **options)


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_every_way_to_save_gives_the_same_documents(tmp_path, way):
    save = WAYS_TO_SAVE[way]
    assert read(tmp_path, "data.txt", save(TEXT)) == [TEXT]
    assert read(tmp_path, "data.jsonl", save(JSON_LINES)) == DOCUMENTS
    assert read(tmp_path, "misnamed.txt", save(JSON_LINES.replace("\n", "\n\n"))) == DOCUMENTS


def test_joined_files_each_bring_a_mark(tmp_path):
    assert read(tmp_path, "data.jsonl", f"{JSON_LINES}\n".encode("utf-8-sig") * 2) == DOCUMENTS * 2


def test_other_shapes_of_json(tmp_path):
    records = [{"body": text} for text in ["", None, *DOCUMENTS]]
    assert read(tmp_path, "data.json", json.dumps(records, indent=2).encode(), text_key="body") == DOCUMENTS
    assert read(tmp_path, "data.json", json.dumps({"text": "one"}, indent=2).encode()) == ["one"]
    assert read(tmp_path, "data.jsonl", b'"a\\r\\nb"\n"half \\ud83d"') == ["a\nb", "half \ufffd"]


def test_text_that_only_looks_like_json_is_text(tmp_path):
    assert read(tmp_path, "data.txt", b"{ int x; }\n[1]") == ["{ int x; }\n[1]"]


def test_a_named_encoding(tmp_path):
    assert read(tmp_path, "data.txt", "café".encode("cp1252"), encoding="cp1252") == ["café"]
    unmarked = "Łódź is a city.".encode("utf-16-le")  # whose first bytes do not show its encoding
    assert read(tmp_path, "data.txt", unmarked, encoding="utf-16-le") == ["Łódź is a city."]
    with pytest.raises(RunError, match="--encoding, such as cp1252 or utf-16-le"):
        read(tmp_path, "data.txt", unmarked)
    with pytest.raises(RunError, match="--encoding zip is not"):
        read(tmp_path, "data.txt", b"abc", encoding="zip")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", codecs.BOM_UTF8 + b" \r\n", "is empty"),
        ("a.jsonl", b'{"text": ""}', "is empty"),
        ("a.txt", random.Random(0).randbytes(5000), "is binary"),
        ("a.txt", bytes(100), "is binary"),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0), "is binary"),
        ("a.txt", b"".join(token.to_bytes(2, "little") for token in range(256)), "is binary"),
        ("a.txt", "fine\r\ncafé au lait".encode("cp1252"), "line 2: byte 0xe9 .* --encoding"),
        ("a.txt", codecs.BOM_UTF8 + b"fine\n\xe9 au lait", "line 2: byte 0xe9 is not valid utf-8. "),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3, column 10: not valid JSON"),
        ("a.jsonl", b'{"content": "a"}', r"line 1: the record has no 'text'.*\('content'\) with --text-key"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 5}', "line 2: expected a string under 'text', but found 5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_explained(tmp_path, name, content, message):
    with pytest.raises(RunError, match=message):
        read(tmp_path, name, content)


def test_unreadable_and_huge_files_are_explained(tmp_path):
    with pytest.raises(RunError, match="No such file"):
        read_documents(tmp_path / "missing.txt")
    with pytest.raises(RunError, match="Is a directory"):
        read_documents(tmp_path)
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(RunError, match="over the limit of 512 MiB"):
        read_documents(tmp_path / "huge.txt")


def test_the_default_text_is_the_standard_librarys():
    documents = list(stdlib_documents())
    assert random.Random.shuffle.__doc__ in documents
    assert sum(map(len, documents)) > 500_000


def test_printed_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r\x9b\n\t[b]") == "a\\x1b[2J\\r\\x9b\n\t[b]"
