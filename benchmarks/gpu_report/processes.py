"""Running the report's parts, each in processes of its own and with a limit on its time."""

import ctypes
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
OK = "ok"
RUNNING = "running"
OUT_OF_TIME = "ran out of time"
NOT_RUN = "not run"

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.2
_SECONDS_TO_DIE = 5  # a process that waits in the GPU's driver may ignore even SIGKILL


@dataclass
class Part:
    """A command, and what has become of it."""

    name: str  # which is also that of its files
    command: Sequence[object]
    variables: Mapping[str, str] = field(default_factory=dict)  # beside those of the whole report
    shown: int = 3000  # how many characters of its output the page has, from the end
    status: str = NOT_RUN
    note: str = ""  # how it ended, or why it is not to run
    seconds: float | None = None

    def log(self, folder: Path) -> Path:
        return folder / f"{self.name}.log"

    def summary(self, folder: Path) -> Path:
        """If the command writes this file, the page has it in place of the log."""
        return folder / f"{self.name}.txt"


def adopt_orphans() -> None:
    """From now on, what a part leaves behind becomes a child of this process, even if it has a session of its own.

    So the report can end all of its own processes, and never has to look for them by name.
    """
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt the processes that a part leaves behind")


def run_together(
    parts: Sequence[Part], seconds: float, folder: Path, variables: Mapping[str, str], changed: Callable[[], None]
) -> int:
    """Run `parts` at once, for at most `seconds`, and call `changed` whenever one has a new status.

    It then ends every descendant of this process, and returns the number of those that would not end.
    """
    start = time.monotonic()
    running: list[tuple[Part, subprocess.Popen]] = []
    ending = "interrupted"
    try:
        for part in parts:
            running.append((part, _start(part, folder, variables)))
            part.status = RUNNING
        changed()
        while any(part.status == RUNNING for part in parts) and time.monotonic() < start + seconds:
            time.sleep(_POLL_SECONDS)
            for part, process in running:
                if part.status == RUNNING and process.poll() is not None:
                    part.status, part.note = _outcome(process.returncode)
                    part.seconds = time.monotonic() - start
                    changed()
        ending = OUT_OF_TIME
    finally:
        for part in parts:
            if part.status == RUNNING:
                part.status = ending
                part.seconds = time.monotonic() - start
        survivors = _end_descendants()
        changed()
    return survivors


def _start(part: Part, folder: Path, variables: Mapping[str, str]) -> subprocess.Popen:
    """In a session of its own, so that Ctrl-C reaches only the report, and a part cannot signal the report's group."""
    with part.log(folder).open("wb") as log:
        return subprocess.Popen(
            list(map(str, part.command)),
            cwd=ROOT,
            env={**variables, **part.variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _outcome(exit_status: int) -> tuple[str, str]:
    if exit_status < 0:
        return "crashed", signal.strsignal(-exit_status) or f"signal {-exit_status}"
    return ("failed", f"exit status {exit_status}") if exit_status else (OK, "")


def _end_descendants() -> int:
    """It looks again after each round, since a process may have started another just before its end."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=_POLL_SECONDS)
    return len(descendants)
