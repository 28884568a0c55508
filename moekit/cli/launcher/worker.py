"""The program of each rank that `launch` starts. The two talk through files in a private folder."""

import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from moekit.cli.signals import STOP_SIGNALS
from moekit.io.messages import RunError, one_line

Value = TypeVar("Value")

PROGRAM = f"import sys; from {__name__} import main; main(*sys.argv[1:])"


@dataclass(frozen=True)
class Worker:
    """What the work knows of the rank that it runs on."""

    rank: int
    world_size: int
    folder: Path  # shared by the ranks, which can meet through a `FileStore` in it

    def announce(self, activity: str) -> None:
        """Name what the rank is doing, for the error message if it fails."""
        post(self.folder / f"activity-{self.rank}", activity)

    def take_own_cores(self) -> None:
        """If there is one for each thread of each rank. Threads that start later, such as gloo's, stay on them."""
        if sys.platform != "linux":
            return
        cores = sorted(os.sched_getaffinity(0))
        share = len(cores) // self.world_size
        if share >= torch.get_num_threads():
            with suppress(OSError):  # a sandbox may forbid it
                os.sched_setaffinity(0, cores[self.rank * share : (self.rank + 1) * share])
        use_batch_scheduling()


@dataclass(frozen=True)
class Rank:
    """A rank's place in its process group, and the few things that ranks tell each other between steps."""

    device: torch.device
    index: int = 0
    group: dist.ProcessGroup | None = None  # None if it is alone

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`. No rank returns before all have called."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.group.size()
        dist.all_gather_object(values, value, group=self.group)
        return values

    def first_reason(self, reason: str | None) -> str | None:
        """That of the first rank that has one, so that all act alike."""
        return next(filter(None, self.gather(reason)), None)

    def finish_work(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def start_together(self) -> None:
        """Wait until every rank's device is idle."""
        self.finish_work()
        self.gather(None)


def join_group(index: int, size: int, device_type: str, store: Path) -> Rank:
    """Even a lone rank gets a process group, because Megatron needs one."""
    on_gpu = device_type == "cuda"
    device = torch.device("cuda", index) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.FileStore(str(store)), rank=index, world_size=size)
    return Rank(device, index, dist.group.WORLD if size > 1 else None)


def use_batch_scheduling() -> None:
    """By default gloo's threads preempt the holder of a lock, and spin on it until their turn ends."""
    with suppress(OSError):
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def post(path: Path, value: object) -> None:
    """A reader finds the whole value or none."""
    draft = path.with_name(f"draft-{os.getpid()}")
    draft.write_bytes(pickle.dumps(value))
    draft.replace(path)


def read(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None


def main(folder: str, launcher_pid: str) -> None:
    gc.freeze()  # or the collector would walk all that is imported, and so copy it in a fork
    _detach()
    threading.Thread(target=_die_with, args=(int(launcher_pid),), daemon=True).start()
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    worker = Worker(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(folder))
    try:
        work = read(worker.folder / "work")
        for number, result in enumerate(work(worker) or ()):
            if worker.rank == 0:
                post(worker.folder / f"result-{number}", result)
        post(worker.folder / f"finished-{worker.rank}", True)
    except Exception as error:
        with suppress(OSError):  # the output may be the very cause
            sys.stdout.flush()
        if not (worker.folder / "error").exists():  # the first is the cause
            post(worker.folder / "error", (worker.rank, *_describe(error)))
        threading.Event().wait()  # for the launcher to end it. If it left, its peers would fail too, and hide the cause


def _describe(error: Exception) -> tuple[str, str]:
    """One line, and the traceback of an error that was not foreseen."""
    if isinstance(error, RunError):
        return one_line(error), ""
    return f"{type(error).__name__}: {one_line(error)}", traceback.format_exc()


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
