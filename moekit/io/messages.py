"""What the commands tell their user."""

import logging
import sys
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class RunError(Exception):
    """A failure whose message says all that the user needs. It is shown as one line, with no traceback."""


@contextmanager
def as_value_error() -> Iterator[None]:
    """For a library function that shares its checks with a command."""
    try:
        yield
    except RunError as error:
        raise ValueError(str(error)) from None


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that it cannot drive the terminal."""
    shown = "".join(
        repr(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") and char not in "\n\t" else char for char in text
    )
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: object) -> str:
    return printable(" ".join(line.strip() for line in str(text).splitlines()))


@contextmanager
def quietly(level: int = logging.WARNING) -> Iterator[None]:
    """Hide warnings, and logs up to `level`. Megatron, for one, names every package that it can do without."""
    previous = logging.root.manager.disable
    logging.disable(level)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
