"""Adding winners to the file of tuned tiles, which other runs may be adding to as well."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moekit.io.console import console
from moekit.io.messages import RunError, printable
from moekit.io.text_files import write_whole
from moekit.kernels.experts.triton import tuned


def read_for_adding(file: Path) -> dict[tuned.Key, tuned.Entry]:
    """The entries so far. It refuses now what `add` would refuse after all the work."""
    with _locked(file.resolve()):
        try:
            return tuned.read(file)
        except tuned.Damaged:
            return {}


def add(file: Path, key: tuned.Key, entry: tuned.Entry) -> None:
    file = file.resolve()  # every link to a shared file has to take the same lock
    with _locked(file):
        try:
            entries = tuned.read(file)
        except tuned.Damaged as error:
            entries = {}
            console(stderr=True).print(printable(f"warning: {error} It is kept as {_set_aside(file)}."), style="yellow")
        write_whole(file, tuned.as_text(entries | {key: entry}))


def _set_aside(file: Path) -> Path:
    number = 1
    while (place := file.with_name(f"{file.name}.damaged-{number}")).exists():
        number += 1
    return file.rename(place)


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.exists() and not os.access(file, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        with file.with_name(f"{file.name}.lock").open("w") as lock:
            with suppress(PermissionError):  # only its owner can, and has done so
                os.fchmod(lock.fileno(), 0o666)  # for the other users of a shared folder
            fcntl.lockf(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise RunError(f"Cannot write {file}: {error.strerror}. Set {tuned.PATH_VARIABLE} to another file.") from None
