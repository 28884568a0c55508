"""The program of each rank that `moekit train` starts itself: `python -m moekit.cli.train.worker SCRATCH PID`."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from moekit.io.messages import RunError, one_line

JOB_FILE = "job.pickle"
FAILURE_FILE = "failure.txt"  # one line with the cause, and then the traceback if it was not foreseen


def main(scratch: Path, launcher: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would not act on it until a collective returns
    threading.Thread(target=_die_with, args=(launcher,), daemon=True).start()
    try:
        from moekit.cli.train.rank import process_group, train

        job = pickle.loads((scratch / JOB_FILE).read_bytes())
        with process_group(job.device):
            train(job)
    except Exception as error:
        report = one_line(error)
        if not isinstance(error, RunError):
            report = f"Rank {os.environ['RANK']} failed: {type(error).__name__}: {report}\n{traceback.format_exc()}"
        # The first rank to fail is the cause. The others fail because it has gone, and so write later.
        with suppress(FileExistsError), (scratch / FAILURE_FILE).open("x", encoding="utf-8") as file:
            file.write(report)
        sys.stdout.flush()
        os._exit(1)  # a normal exit could wait on a collective


def _die_with(launcher: int) -> None:
    """A launcher that is killed outright cannot end its ranks."""
    while os.getppid() == launcher:
        time.sleep(0.5)
    if os.getpgrp() == os.getpid():  # a checkpoint's writers are this rank's children
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
