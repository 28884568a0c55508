"""An output folder that is built beside its place, and gets its name only once it is whole."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.filesize import decimal

from moekit.io.messages import RunError


def check_target(target: Path) -> None:
    """Refuse now what the rename would refuse after all the work."""
    place = _place(target)
    if os.path.lexists(place) and (not place.is_dir() or any(place.iterdir())):
        raise RunError(f"{target} already exists, and is not an empty folder. Name a new one.")
    if place.is_mount() or place == Path.cwd():
        raise RunError(f"{target} is a mount point or the current folder, so it cannot be replaced. Name one in it.")


def leftovers(target: Path) -> list[Path]:
    """The unfinished folders of other runs for this target, which were killed or are still going."""
    place = _place(target)
    return sorted(place.parent.glob(f"{glob.escape(_prefix(place))}*"))


@contextmanager
def staged_folder(target: Path, nbytes: int) -> Iterator[Path]:
    """A folder with room for `nbytes`, which becomes `target`, or is removed if the block raises anything."""
    check_target(target)
    place = _place(target)
    free = shutil.disk_usage(next(parent for parent in place.parents if parent.exists())).free
    if 0 < free < nbytes:  # some network file systems report no size
        raise RunError(f"{target} needs {decimal(nbytes)}, but its disk has {decimal(free)} free.")
    folder = place.with_name(_prefix(place) + secrets.token_hex(4))
    try:
        folder.mkdir(parents=True)
        yield folder
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # or a power cut could keep the name and lose the data
        check_target(target)
        folder.rename(place)
    except OSError as error:
        raise RunError(f"Cannot make {target}: {error}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _place(target: Path) -> Path:
    return Path(os.path.realpath(target))


def _prefix(place: Path) -> str:
    return f".{place.name[:50]}.partial-"  # a name may have 255 bytes
