"""The program of each rank that `launch` starts."""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import torch

from moekit.cli.launcher.mailbox import Mailbox
from moekit.cli.signals import STOP_SIGNALS
from moekit.io.messages import RunError, one_line

PROGRAM = f"import sys; from {__name__} import main; main(*sys.argv[1:])"


class Worker:
    """What the work knows of the rank that it runs on."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.rank = int(os.environ["RANK"])
        self.world_size = int(os.environ["WORLD_SIZE"])
        self.store_path = mailbox.folder / "store"  # for a `FileStore`, through which the ranks meet
        self._mailbox = mailbox

    def announce(self, activity: str) -> None:
        """Say what a failure from now on should be put down to."""
        self._mailbox.post_activity(self.rank, activity)


def main(folder: str, launcher_pid: str) -> None:
    gc.freeze()  # or the collector would walk all that is imported, and so copy it in a fork
    _detach()
    threading.Thread(target=_die_with, args=(int(launcher_pid),), daemon=True).start()
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    mailbox = Mailbox(Path(folder))
    worker = Worker(mailbox)
    try:
        for result in mailbox.work()(worker):
            if worker.rank == 0:
                mailbox.post_result(result)
        mailbox.post_finished(worker.rank)
    except Exception as error:
        with suppress(OSError):  # the output may be the very cause
            sys.stdout.flush()
        if isinstance(error, RunError):
            mailbox.post_error(worker.rank, one_line(error), "")
        else:
            mailbox.post_error(worker.rank, f"{type(error).__name__}: {one_line(error)}", traceback.format_exc())
        threading.Event().wait()  # for the launcher to end it. If it left, its peers would fail too, and hide the cause


def _detach() -> None:
    """Lead a process group, which ends as a whole. A forked rank starts in the launcher's, and with its handlers."""
    if os.getpgrp() != os.getpid():
        os.setsid()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # Python would not act on one until a collective returns
    # torch has this one sent to a forked rank when the launcher dies, which would end it before its children.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _die_with(launcher_pid: int) -> None:
    """A launcher that is killed outright cannot end its ranks."""
    while os.getppid() == launcher_pid:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)
