"""Count and time what one layer asks of a GPU's host, and fail if a target is missed.

Times are set against a baseline from git's history. Each version has a process of its own, and the two take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
BASELINE = "e9c1f15"
MOST_LAUNCHES = {"EP=1": 37, "EP=8": 65}
MOST_TIME = {"step": 0.6, "after_sync": 1.0}  # as a share of the baseline's
MOST_FILES = 25  # that a forward pass enters
MOST_STEP_CALLS = 3500
STEP_LAYOUT = "EP=1, a module per expert"  # which makes the most calls

Calls = dict[str, dict[str, int]]  # by file, and then by function


class Counts(NamedTuple):
    launches: int  # with the collectives
    uploads: int
    syncs: int

    @classmethod
    def of(cls, events: list[str]) -> "Counts":
        kinds = Counter(event.split()[0] for event in events)
        return cls(kinds["triton"] + kinds["torch"] + kinds["collective"], kinds["upload"], kinds["sync"])


def start(module: str, tree: Path, *arguments: object) -> subprocess.Popen:
    """One of this package's modules, as it is in `tree`."""
    environment = os.environ | {
        "PYTHONPATH": str(tree),
        "TRITON_INTERPRET": str(int("count" in arguments)),
        "CUDA_VISIBLE_DEVICES": "",
        "MOEKIT_TILES": str(tree / "no-tiles"),
        "PYTHONWARNINGS": "ignore",
    }
    command = [sys.executable, "-P", "-m", f"benchmarks.host_work.{module}", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def answer(process: subprocess.Popen) -> Any:
    if line := process.stdout.readline():
        return json.loads(line)
    sys.exit("error: a measuring process failed")


def list_events(tree: Path, file: Path) -> dict[str, list[str]]:
    with start("layers", tree, "count", file) as process:
        return answer(process)


def forward_calls() -> tuple[Calls, Calls]:
    """moekit's layer in moekit's files, and stock's in Megatron's. What stands in for a GPU is no part of either."""
    with start("calls", ROOT) as process:
        found = answer(process)
    ours = _within(found["moekit"], f"{ROOT / 'moekit'}/")
    ours = {file: calls for file, calls in ours.items() if not file.startswith("cpu_host/")}
    return ours, _within(found["stock"], "/megatron/core/")


def _within(calls: Calls, folder: str) -> Calls:
    return {file.partition(folder)[2]: functions for file, functions in calls.items() if folder in file}


def total(calls: Calls) -> int:
    return sum(sum(functions.values()) for functions in calls.values())


def print_by_file(calls: Calls, by_function: bool) -> None:
    for file, functions in sorted(calls.items()):
        details = ", ".join(f"{name} {count}" for name, count in Counter(functions).most_common())
        name = file.removeprefix(f"{ROOT}/").rpartition("site-packages/")[2]
        print(f"{sum(functions.values()):6}  {name}" + (f": {details}" if by_function else ""))


def report_forward_calls(by_function: bool) -> list[str]:
    """This and the next two print their figures, and return the targets that are missed."""
    ours, stock = forward_calls()
    for name, calls in (("moekit's", ours), ("Stock's", stock)):
        print(f"\n{name} forward pass at EP=2 enters {len(calls)} files, and makes {total(calls)} calls.")
        print_by_file(calls, by_function)
    return ["the forward pass's files and calls"] if len(ours) > MOST_FILES or total(ours) > total(stock) else []


def report_step_calls(recording: Path, by_function: bool) -> list[str]:
    with start("layers", ROOT, "calls", recording) as process:
        steps = answer(process)
    print("\nA step on the Triton path makes these calls, with those of torch, Triton and built-in functions:")
    for layout, calls in steps.items():
        print(f"{total(calls):6}  {layout}")
    print(f"\nBy file, at {STEP_LAYOUT}:")
    print_by_file(steps[STEP_LAYOUT], by_function)
    return ["a step's calls"] if total(steps[STEP_LAYOUT]) > MOST_STEP_CALLS else []


def report_times(events: dict[str, list[str]], recording: Path, turns: int) -> list[str]:
    baseline = recording.with_name("baseline")
    baseline.mkdir()
    archive = subprocess.run(["git", "archive", BASELINE], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", baseline], input=archive.stdout, check=True)
    list_events(baseline, baseline / "recording.pt")
    missed = []
    print(f"\nIn brackets is each time's share of that of commit {BASELINE}.\n")
    print("| Layout | Launches | Uploads | Syncs | Host time, ms | From the sync to the first GEMM, ms |")
    print("|---" * 6 + "|")
    with (
        start("layers", ROOT, "time", recording) as ours,
        start("layers", baseline, "time", baseline / "recording.pt") as theirs,
    ):
        for layout in events:
            counts = Counts.of(events[layout])
            cells = list(map(str, counts))
            if counts.launches > MOST_LAUNCHES[layout.partition(",")[0]] or counts.uploads:
                missed.append(f"the counts at {layout}")
            new, old = median_times([ours, theirs], layout, turns)
            for name, seconds in new.items():
                cells.append(f"{seconds * 1e3:.2f} ({seconds / old[name]:.0%})")
                if seconds > MOST_TIME[name] * old[name]:
                    missed.append(f"the time of {name} at {layout}")
            print(f"| {layout} | {' | '.join(cells)} |", flush=True)
    return missed


def median_times(processes: list[subprocess.Popen], layout: str, turns: int) -> list[dict[str, float]]:
    steps: list[list[dict[str, float]]] = [[] for _ in processes]
    for _ in range(turns):
        for process, own in zip(processes, steps, strict=True):
            print(layout, file=process.stdin, flush=True)
            own += answer(process)
    return [{name: statistics.median(step[name] for step in own) for name in own[0]} for own in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("forward", "step", "time"), help="only one count of calls, or the times")
    parser.add_argument("--functions", action="store_true", help="list each file's calls by function")
    parser.add_argument("--turns", type=int, default=30, help="how often each version is timed on each layout")
    parser.add_argument("--events", action="store_true", help="list a step's launches, uploads and syncs")
    options = parser.parse_args()
    missed = report_forward_calls(options.functions) if options.only in (None, "forward") else []
    if options.only != "forward":
        with tempfile.TemporaryDirectory(prefix="moekit-") as folder:
            recording = Path(folder, "recording.pt")
            events = list_events(ROOT, recording)
            if options.only != "time":
                missed += report_step_calls(recording, options.functions)
            if options.only != "step":
                missed += report_times(events, recording, options.turns)
        for layout, names in events.items() if options.events else ():
            print(f"\n{layout}: {', '.join(names)}")
    if missed:
        sys.exit(f"error: Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
