"""Keeping what a rehearsal writes apart from what a GPU job does.

A rehearsal marks each of its output folders, and each checkpoint before it writes any of it. A checkpoint has its own
mark because it may be moved, and because a job that knows nothing of moekit may later save beside it.
"""

import re
from pathlib import Path

import torch

from moekit.megatron.checkpoints.marks import Mark, is_in_object_store

REHEARSAL = Mark("moekit-rehearsal")
_CHECKPOINT_NAME = re.compile(r"iter_\d+|release")
_OF_A_CHECKPOINT = ("mp_rank_*", "*.distcp", ".metadata", "metadata.json", "common.pt")
_OF_A_JOB = ("latest_*", "progress.txt", "moekit-routing*.jsonl", "events.out.tfevents.*")


class Claims:
    """The folders of one rehearsal."""

    def __init__(self) -> None:
        self._own: set[Path] = set()  # one that Megatron is deleting may have lost its mark already

    def claim_output(self, folder: str, is_recursive: bool = False) -> None:
        """For checkpoints or logs. `is_recursive` is for one that Megatron cleans up at any depth."""
        path = _local(folder)
        self._check_checkpoints(path, is_recursive)
        if (file := _first(path, _OF_A_JOB)) and not REHEARSAL.is_on(path):
            raise _foreign(path, file)
        REHEARSAL.put_on(path)

    def claim_checkpoint(self, folder: str | Path) -> None:
        path = _local(folder)
        if _CHECKPOINT_NAME.fullmatch(path.name):
            self._check_checkpoints(path.parent)
        if (file := _first(path, _OF_A_CHECKPOINT)) and not REHEARSAL.is_on(path):
            raise _foreign(path, file)
        self.mark_checkpoint(path)

    def mark_checkpoint(self, folder: Path) -> None:
        REHEARSAL.put_on(folder)
        self._own.add(folder.absolute())

    def _check_checkpoints(self, root: Path, is_recursive: bool = False) -> None:
        for checkpoint in _checkpoints(root, is_recursive):
            if checkpoint.absolute() not in self._own and not REHEARSAL.is_on(checkpoint):
                raise _foreign(root, checkpoint)
            self._own.add(checkpoint.absolute())


def checkpoint_around(path: str | Path) -> Path | None:
    """The iteration's folder, from the name of that folder or of a rank's file in it."""
    nearest = [Path(path), *Path(path).parents][:3]
    return next((each for each in nearest if _CHECKPOINT_NAME.fullmatch(each.name)), None)


def take_over_output(folder: str) -> None:
    """For a GPU job. A rehearsal that has left no checkpoint there loses its claim."""
    path = Path(folder)
    for checkpoint in _checkpoints(path):
        refuse_on_gpu(checkpoint)
    if REHEARSAL.is_on(path):
        REHEARSAL.path(path).unlink(missing_ok=True)


def refuse_on_gpu(checkpoint: str | Path) -> None:
    path = Path(checkpoint)
    if torch.cuda.device_count() and REHEARSAL.is_on(path):
        raise ValueError(
            f"A rehearsal on the CPU saved {path}, and a GPU job neither loads that nor saves beside it. "
            f"Use another folder, or delete what the rehearsal saved. If you do want it, delete {REHEARSAL.path(path)}."
        )


def _checkpoints(root: Path, is_recursive: bool = False) -> list[Path]:
    patterns = ("**/iter_*",) if is_recursive else ("iter_*", "release", "non_persistent/**/iter_*")
    return [each for pattern in patterns for each in sorted(root.glob(pattern)) if _first(each, _OF_A_CHECKPOINT)]


def _first(folder: Path, patterns: tuple[str, ...]) -> Path | None:
    return next((path for pattern in patterns for path in folder.glob(pattern)), None)


def _local(folder: str | Path) -> Path:
    if is_in_object_store(folder):
        raise ValueError(f"There is no GPU, and a rehearsal cannot tell whose {folder} is. Give it a local folder.")
    return Path(folder)


def _foreign(folder: Path, found: Path) -> ValueError:
    return ValueError(
        f"There is no GPU, so this is a rehearsal, and it does not write to {folder}, where another job has saved "
        f"{found.relative_to(folder)}. If this node should have a GPU, see why torch finds none. "
        "To rehearse, name a new folder for the output. It may still load from the old one."
    )
