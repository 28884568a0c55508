"""An output folder that is built beside its place, and gets its name only once it is whole."""

import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from moekit.io.messages import RunError


@dataclass(frozen=True)
class StagedFolder:
    """`begin`, write into `draft`, then `commit`. Whenever the writer dies, `place` is whole or absent.

    Many ranks may write into the draft, but only one calls these methods.
    """

    place: Path
    draft: Path  # on the same file system

    def begin(self) -> None:
        """Make an empty draft, in place of any that a killed writer left."""
        shutil.rmtree(self.draft, ignore_errors=True)
        self.draft.mkdir(parents=True)

    def commit(self, replaced: Path | None = None) -> None:
        """Give the draft its name. With `replaced`, a folder that has the name waits there until that is done."""
        for path in filter(Path.is_file, self.draft.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # or a power cut could keep the name and lose the data
        if replaced and self.place.exists() and any(self.place.iterdir()):
            shutil.rmtree(replaced, ignore_errors=True)
            self.place.rename(replaced)
        self.draft.rename(self.place)
        if replaced:
            shutil.rmtree(replaced, ignore_errors=True)

    def remove(self) -> None:
        """The reverse of `commit`: the folder loses its name before it loses a file."""
        self.place.rename(self.draft)
        shutil.rmtree(self.draft)


def check_target(target: Path) -> None:
    """Refuse now what the rename would refuse after all the work."""
    place = real_place(target)
    if os.path.lexists(place) and (not place.is_dir() or any(place.iterdir())):
        raise RunError(f"{target} already exists, and is not an empty folder. Name a new one.")
    if place.is_mount() or place == Path.cwd():
        raise RunError(f"{target} is a mount point or the current folder, so it cannot be replaced. Name one in it.")


def leftovers(*targets: Path) -> list[Path]:
    """The drafts of other runs for these targets, which were killed or are still going."""
    drafts = {place.with_name(_prefix(place)) for place in map(real_place, targets)}  # but for their random ends
    found = (each for parent in {draft.parent for draft in drafts} for each in parent.glob(".*.partial-*"))
    return sorted(
        each for each in found if each.with_name(re.sub("[0-9a-f]+$", "", each.name)) in drafts and each not in drafts
    )


def remove_leftovers(*targets: Path) -> None:
    """For targets that are whole. A run that is still going loses nothing, since its target is there."""
    for draft in leftovers(*targets):
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def leftover_note(folder: Path) -> str:
    return f"{folder} is from a run that was killed, or is still going. It is removed when its target is whole."


@contextmanager
def staged_folder(target: Path, nbytes: int) -> Iterator[Path]:
    """A folder with room for `nbytes`, which becomes `target`, or is removed if the block raises anything."""
    check_target(target)
    place = real_place(target)
    _check_room(target, nbytes)
    staged = StagedFolder(place, place.with_name(_prefix(place) + secrets.token_hex(4)))  # two runs may race
    try:
        staged.begin()
        yield staged.draft
        check_target(target)
        staged.commit()
        remove_leftovers(target)
    except OSError as error:
        check_target(target)  # a run that finished first has removed this one's draft
        raise RunError(f"Cannot make {target}: {error}") from None
    finally:
        shutil.rmtree(staged.draft, ignore_errors=True)


@contextmanager
def staged_file(target: Path, nbytes: int) -> Iterator[Path]:
    """The same for one file. Of two runs that write the same bytes to it, both succeed."""
    _check_room(target, nbytes)
    draft = target.with_name(_prefix(target) + secrets.token_hex(4))
    try:
        draft.parent.mkdir(exist_ok=True)
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if not target.is_file():  # a run that finished first has removed this one's draft
            raise RunError(f"Cannot make {target}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)


def real_place(target: Path) -> Path:
    """Behind any links, since a rename would replace the link and not the folder."""
    return Path(os.path.realpath(target))


def _check_room(target: Path, nbytes: int) -> None:
    free = shutil.disk_usage(next(parent for parent in real_place(target).parents if parent.exists())).free
    if 0 < free < nbytes:  # some network file systems report no size
        from rich.filesize import decimal  # only here, since the library's own saves do without Rich

        raise RunError(f"{target} needs {decimal(nbytes)}, but its disk has {decimal(free)} free.")


def _prefix(place: Path) -> str:
    name = place.name
    if len(name) > 50:  # a name may have 255 bytes, and two targets must not share their drafts
        name = f"{name[:50]}-{zlib.crc32(os.fsencode(name)):08x}"
    return f".{name}.partial-"
