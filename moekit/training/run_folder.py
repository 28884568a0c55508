"""A run's folder: run.json says how it was started, and metrics.jsonl has a line for each step."""

import json
import math
from pathlib import Path
from typing import Any

import moekit
from moekit.messages import RunError
from moekit.training.text import parse_json, read_text

FORMAT_VERSION = 1
RUN_FILE, METRICS_FILE = "run.json", "metrics.jsonl"
_MAX_METRICS_BYTES = 2 * 2**30


def check_unused(folder: Path) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            raise _in_use(folder)
    except OSError as error:
        raise RunError(f"Cannot use {folder} as the output folder: {error.strerror}.") from None


def claim(folder: Path, description: dict[str, Any]) -> None:
    """Make `folder` this run's. Of two runs that ask at once, one gets it."""
    check_unused(folder)
    header = {"format": "moekit-run", "format_version": FORMAT_VERSION, "moekit": moekit.__version__}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / RUN_FILE).open("x", encoding="utf-8") as file:
            file.write(json.dumps(header | description, indent=2) + "\n")
    except FileExistsError:
        raise _in_use(folder) from None
    except OSError as error:
        raise RunError(f"Cannot write to the output folder {folder}: {error.strerror}.") from None


def _in_use(folder: Path) -> RunError:
    return RunError(f"The output folder {folder} is in use: it is not empty. Choose another with --out.")


def append_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    with (folder / METRICS_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(metrics, allow_nan=False) + "\n")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The steps so far, of a run that may be finished, killed or still going."""
    path = folder / METRICS_FILE
    if not path.is_file():
        raise RunError(f"{folder} is not the folder of a run that has made a step: it has no {METRICS_FILE}.")
    if (folder / RUN_FILE).exists():
        header = parse_json(read_text(folder / RUN_FILE), folder / RUN_FILE, 1)
        version = header.get("format_version") if isinstance(header, dict) else None
        if version != FORMAT_VERSION:
            raise RunError(f"{folder} has format version {version}, and this moekit reads {FORMAT_VERSION}.")

    lines, steps = read_text(path, max_bytes=_MAX_METRICS_BYTES).split("\n"), []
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
    if not steps:
        raise RunError(f"{path} has no steps yet.")
    return steps


def _is_step(step: dict[str, Any]) -> bool:
    load = step.get("tokens_per_expert") or {}
    if not isinstance(load, dict) or not all(isinstance(counts, list) and counts for counts in load.values()):
        return False
    optional = [step[name] for name in ("held_out_loss", "aux_loss") if step.get(name) is not None]
    numbers = [
        step.get("step"),
        step.get("loss"),
        *optional,
        *(n for counts in load.values() for n in counts),
    ]
    return all(isinstance(number, int | float) and math.isfinite(number) for number in numbers)
