"""A run's folder: run.json says how it was started, metrics.jsonl has a line for each step, and
checkpoints/ holds the last whole checkpoint.
"""

import fcntl
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import moekit
from moekit.io.messages import RunError
from moekit.io.text_files import parse_json, read_text, write_whole

FORMAT_VERSION = 1
RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
_MAX_METRICS_BYTES = 2 * 2**30


def check_unused(folder: Path) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            raise _in_use(folder)
    except OSError as error:
        raise RunError(f"Cannot use {folder} as the output folder: {error.strerror}.") from None


@contextmanager
def claim(folder: Path, description: dict[str, Any], resume: bool = False) -> Iterator[None]:
    """Make `folder` this run's, for as long as the context lasts. Of two runs that ask at once, one gets it.

    A run that is resumed keeps its run.json, which the caller replaces once the run is under way.
    """
    if not (resume and (folder / RUN_FILE).exists()):
        check_unused(folder)
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / RUN_FILE).touch(exist_ok=resume)
            lock = os.open(folder, os.O_RDONLY)
            held.callback(os.close, lock)
            _lock(lock, folder)
            if not (folder / RUN_FILE).stat().st_size:
                write_header(folder, description)
        except FileExistsError:
            raise _in_use(folder) from None
        except OSError as error:
            raise RunError(f"Cannot write to the output folder {folder}: {error.strerror}.") from None
        yield


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RunError(f"The run in {folder} is still going.") from None
    except OSError:  # some cluster file systems have no locks
        pass


def write_header(folder: Path, description: dict[str, Any]) -> None:
    header = {"format": "moekit-run", "format_version": FORMAT_VERSION, "moekit": moekit.__version__}
    write_whole(folder / RUN_FILE, json.dumps(header | description, indent=2) + "\n")


def read_header(folder: Path) -> dict[str, Any] | None:
    """run.json, or None if no run has got as far as writing it."""
    path = folder / RUN_FILE
    if not path.is_file() or not path.stat().st_size:
        return None
    header: Any = parse_json(read_text(path), path, 1)
    version = header.get("format_version") if isinstance(header, dict) else None
    if version != FORMAT_VERSION:
        raise RunError(f"{folder} has format version {version}, and this moekit reads {FORMAT_VERSION}.")
    return header


def checkpoint_folder(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"iter_{step:07d}"


def saved_steps(folder: Path) -> list[int]:
    names = (each.name for each in (folder / CHECKPOINTS).glob("iter_*"))
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"iter_\d{7,}", name, re.ASCII))


def metrics_until(folder: Path, step: int) -> list[dict[str, Any]]:
    path = folder / METRICS_FILE
    return [each for each in _whole_steps(path) if each["step"] <= step] if step and path.exists() else []


def rewind_metrics(folder: Path, step: int) -> None:
    """Drop the steps after `step`, which are being made again."""
    path = folder / METRICS_FILE
    if path.exists():
        write_whole(path, "".join(json.dumps(each) + "\n" for each in metrics_until(folder, step)))


def _in_use(folder: Path) -> RunError:
    other = ", or pass --resume" if os.path.exists(folder / RUN_FILE) else ""
    return RunError(f"The output folder {folder} is in use: it is not empty. Choose another with --out{other}.")


def append_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    with (folder / METRICS_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(metrics, allow_nan=False) + "\n")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The steps so far, of a run that may be finished, killed or still going."""
    path = folder / METRICS_FILE
    read_header(folder)
    if not (steps := _whole_steps(path)):
        raise RunError(f"{path} has no steps yet.")
    return steps


def _whole_steps(path: Path) -> list[dict[str, Any]]:
    lines = read_text(path, max_bytes=_MAX_METRICS_BYTES).split("\n")
    steps = []
    shapes = None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            step = parse_json(line, path, number)
        except RunError:
            if number == len(lines):  # the last line has no ending: it was cut short as it was written
                break
            raise
        if not isinstance(step, dict) or not _is_step(step):
            raise RunError(f'{path}, line {number}: expected numbers under "step", "loss" and the other metrics.')
        if load := step.get("tokens_per_expert"):
            these = {layer: len(counts) for layer, counts in load.items()}
            if these != (shapes := shapes or these):
                raise RunError(f"{path}, line {number}: the layers or experts differ from the earlier lines'.")
        steps.append(step)
    return steps


def _is_step(step: dict[str, Any]) -> bool:
    load = step.get("tokens_per_expert") or {}
    if not isinstance(load, dict) or not all(isinstance(counts, list) and counts for counts in load.values()):
        return False
    optional = [step[name] for name in ("held_out_loss", "aux_loss") if step.get(name) is not None]
    numbers = [step.get("step"), step.get("loss"), *optional, *(n for counts in load.values() for n in counts)]
    return all(isinstance(number, int | float) and math.isfinite(number) for number in numbers)
