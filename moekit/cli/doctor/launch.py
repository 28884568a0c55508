"""Run the checks in another process, so that a crash or a hang in a kernel becomes a line of the report."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

from moekit.cli.doctor.checks import all_checks

WORKER = "moekit.cli.doctor.worker"


class Finding(NamedTuple):
    name: str
    status: str  # "ok", "FAILED" or "not run"
    reason: str = ""
    seconds: float | None = None


def examine(device: str, seconds: float) -> Iterator[Finding]:
    """A finding for every check, as each is ready. Those that are not done in time have failed."""
    names, deadline, done = list(all_checks(torch.device(device))), time.monotonic() + seconds, 0
    while done < len(names):
        for fields in _run_worker(device, done, len(names) - done, deadline):
            yield Finding(names[done], *fields)
            done += 1


def _run_worker(device: str, first: int, count: int, deadline: float) -> Iterator[list]:
    """The outcomes of `count` checks, or of those up to the first failure."""
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": str(int(device == "cpu"))}
    with ExitStack() as cleanup:
        outcomes = cleanup.enter_context(tempfile.NamedTemporaryFile("r", encoding="utf-8"))
        log = cleanup.enter_context(tempfile.NamedTemporaryFile())
        command = [sys.executable, "-P", "-m", WORKER, device, str(first), outcomes.name]
        worker = cleanup.enter_context(subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log))
        cleanup.callback(worker.kill)
        while count:
            code, line = worker.poll(), outcomes.readline()
            if line:
                outcome = json.loads(line)
            elif code is not None:
                last_words = Path(log.name).read_text(errors="replace").strip().rpartition("\n")[2]
                outcome = ["FAILED", f"its process ended with status {code} {last_words:.300}".strip()]
            elif time.monotonic() > deadline:
                outcome = ["FAILED", "time ran out"]
            else:
                time.sleep(0.1)
                continue
            yield outcome
            count = 0 if outcome[0] == "FAILED" else count - 1
