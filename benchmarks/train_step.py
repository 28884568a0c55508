"""The time of a step of the default `moekit train`, with moekit's layer and with stock's. targets.py judges it."""

import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from moekit.io.messages import RunError
from moekit.io.run_folder import read_metrics

STEPS = 120
WARM_UP = 20  # steps that are not counted
# Each layer goes first as often as second, so that a machine's changing speed affects both alike.
RUNS = ("moekit", "stock", "stock", "moekit", "moekit", "stock", "stock", "moekit")


def step_seconds() -> dict[str, float]:
    """By `--layer`: the median over all counted steps of its runs."""
    steps: dict[str, list[float]] = {layer: [] for layer in RUNS}
    for layer in RUNS:
        steps[layer] += _one_run(layer)
    # The run folder has whole milliseconds, and this median interpolates between them.
    return {layer: statistics.median_grouped(each, interval=0.001) for layer, each in steps.items()}


def _one_run(layer: str) -> list[float]:
    with tempfile.TemporaryDirectory(prefix="moekit-") as folder:
        flags = [f"--layer={layer}", f"--steps={STEPS}", f"--out={folder}", "--device=cpu"]
        flags += ["--save-every=0", "--sample-tokens=0"]  # which are no part of a step
        run = subprocess.run([sys.executable, "-m", "moekit", "train", *flags], capture_output=True, text=True)
        if run.returncode:
            raise RunError(f"moekit train --layer {layer} failed: {run.stderr}")
        ends = [step["seconds"] for step in read_metrics(Path(folder))]
    return [round(end - start, 3) for start, end in pairwise(ends[WARM_UP - 1 :])]
