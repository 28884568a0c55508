"""Adding winners to the file of tuned tiles, which other runs may be adding to as well."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moekit.io.console import console
from moekit.io.messages import RunError, printable
from moekit.io.text_files import write_whole
from moekit.kernels.triton import tuned
from moekit.kernels.triton.tiles import Tiling


def check_writable(file: Path) -> None:
    """Refuse now what `add` would refuse after all the work."""
    with _locked(file):
        try:
            tuned.read(file)
        except tuned.Damaged:
            return


def add(file: Path, key: tuned.Key, tiling: Tiling) -> None:
    with _locked(file):
        try:
            entries = tuned.read(file)
        except tuned.Damaged as error:
            entries = {}
            console(stderr=True).print(printable(f"warning: {error} It is kept as {_set_aside(file)}."), style="yellow")
        write_whole(file.resolve(), tuned.as_text(entries | {key: tiling}))


def _set_aside(file: Path) -> Path:
    number = 1
    while (place := file.with_name(f"{file.name}.damaged-{number}")).exists():
        number += 1
    return file.rename(place)


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.with_name(f"{file.name}.lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise RunError(f"Cannot write {file}: {error.strerror}. Set {tuned.PATH_VARIABLE} to another file.") from None
