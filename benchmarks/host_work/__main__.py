"""Count and time what one layer asks of a GPU's host, beside release 0.1.0, and fail if a target is missed.

Each version has processes of its own, and the two take turns. The release comes from git's history.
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
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
RELEASE = "42f7802"
MOST_LAUNCHES = {"EP=1": 35, "EP=8": 65}
MOST_TIME = {"step": 0.40, "after_sync": 0.25}  # as a share of the release's


class Counts(NamedTuple):
    launches: int  # with the collectives
    uploads: int
    syncs: int

    @classmethod
    def of(cls, events: list[str]) -> "Counts":
        kinds = Counter(event.split()[0] for event in events)
        return cls(kinds["triton"] + kinds["torch"] + kinds["collective"], kinds["upload"], kinds["sync"])


def start(mode: str, tree: Path, file: Path) -> subprocess.Popen:
    """layers.py, on the moekit in `tree`."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tree), str(ROOT)]),
        "TRITON_INTERPRET": str(int(mode == "count")),
        "CUDA_VISIBLE_DEVICES": "",
        "MOEKIT_TILES": str(file.with_name("no-tiles")),
        "PYTHONWARNINGS": "ignore",
    }
    command = [sys.executable, "-P", "-m", "benchmarks.host_work.layers", mode, str(file)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def answer(process: subprocess.Popen) -> dict | list:
    if line := process.stdout.readline():
        return json.loads(line)
    sys.exit("error: a measuring process failed")


def list_events(tree: Path, file: Path) -> dict[str, list[str]]:
    with start("count", tree, file) as process:
        return answer(process)


def median_times(processes: list[subprocess.Popen], layout: str, turns: int) -> list[dict[str, float]]:
    steps: list[list[dict[str, float]]] = [[] for _ in processes]
    for _ in range(turns):
        for process, own in zip(processes, steps, strict=True):
            print(layout, file=process.stdin, flush=True)
            own += answer(process)
    return [{name: statistics.median(step[name] for step in own) for name in own[0]} for own in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=30, help="how often each version is timed on each layout")
    parser.add_argument("--events", action="store_true", help="list this version's launches, uploads and syncs")
    options = parser.parse_args()
    missed = []
    with tempfile.TemporaryDirectory(prefix="moekit-") as folder:
        archive = subprocess.run(["git", "archive", RELEASE, "moekit"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        now = (ROOT, Path(folder, "now.pt"))
        then = (Path(folder), Path(folder, "then.pt"))
        events = list_events(*now)
        old_events = list_events(*then)
        print("Each cell has this version's figure, and then that of 0.1.0.\n")
        print("| Layout | Launches | Uploads | Syncs | Host time, ms | From the sync to the first GEMM, ms |")
        print("|---" * 6 + "|")
        with start("time", *now) as ours, start("time", *then) as theirs:
            for layout in events:
                counts = Counts.of(events[layout])
                cells = [f"{new}, {old}" for new, old in zip(counts, Counts.of(old_events[layout]), strict=True)]
                if counts.launches > MOST_LAUNCHES[layout.partition(",")[0]] or counts.uploads:
                    missed.append(f"the counts at {layout}")
                new, old = median_times([ours, theirs], layout, options.turns)
                for name, seconds in new.items():
                    cells.append(f"{seconds * 1e3:.2f}, {old[name] * 1e3:.2f} ({seconds / old[name]:.0%})")
                    if seconds > MOST_TIME[name] * old[name]:
                        missed.append(f"the time of {name} at {layout}")
                print(f"| {layout} | {' | '.join(cells)} |", flush=True)
    if options.events:
        for layout, names in events.items():
            print(f"\n{layout}: {', '.join(names)}")
    if missed:
        sys.exit(f"error: Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
