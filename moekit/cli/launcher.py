"""Start ranks on this machine, and watch them. `train`, `bench`, `doctor` and `tune` all do so through `launch`.

torch's elastic agent starts and stops its workers with `start_processes`, and so does this. The agent's own loop
blocks until the end, so it could neither pass results on nor keep a deadline. The launcher and its ranks talk
through files in a private folder.
"""

import gc
import logging
import math
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.elastic import multiprocessing as elastic
from torch.distributed.elastic.multiprocessing.api import RunProcsResult

from moekit.cli.signals import STOP_SIGNALS, Stopped, keeping_handlers
from moekit.io.messages import RunError, one_line, quietly

Value = TypeVar("Value")

_POLL_SECONDS = 0.1
_PROGRAM = f"import sys; from {__name__} import main; main(*sys.argv[1:])"


@dataclass
class RankFailed(Exception):
    """The work raised an error, or its process ended early. As a string it is the cause, in one line."""

    rank: int
    activity: str | None  # what the rank last announced
    message: str  # one line: the error, or else the last of the process's hidden output
    traceback: str = ""  # of an error other than `RunError`
    exit_code: int | None = None  # if the process ended. Minus the signal's number, if one killed it

    @property
    def killed_by(self) -> signal.Signals | None:
        return signal.Signals(-self.exit_code) if self.exit_code and self.exit_code < 0 else None

    def __str__(self) -> str:
        if self.exit_code is None:
            return self.message
        if self.killed_by == signal.SIGKILL:
            return "killed by SIGKILL, probably for want of memory"
        ending = f"its process ended with status {self.exit_code}"
        if self.killed_by:
            ending = f"killed by {self.killed_by.name}"
        return f"{ending} after {self.message!r}" if self.message else ending


def launch(
    work: Callable[["Worker"], Iterable[Value] | None],
    world_size: int,
    *,
    threads: int | None = None,
    environment: Mapping[str, str] | None = None,
    deadline: float = math.inf,
    show_output: bool = False,
    fork: bool = False,
) -> Generator[Value, None, None]:
    """Call `work` on each of `world_size` ranks, and yield what it yields on rank 0, as each is ready.

    `work` is pickled: a module's function, or a `partial` of one. `threads` is for each rank, and by default they
    share this process's. No rank outlives the iterator, or this process.

    With `fork` the ranks are copies of this process, which spares them seconds of imports. It must not have used
    CUDA or torch's threads, and `environment` comes too late for what it has imported.

    Raises `RankFailed` for the first cause of a failure, and `TimeoutError` once `time.monotonic()`
    passes `deadline`.
    """
    threads = threads or max(torch.get_num_threads() // world_size, 1)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "OMP_NUM_THREADS": str(threads),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTHONPATH": os.pathsep.join(sys.path),  # with -P, ranks import what this process does
        **(environment or {}),
    }
    environments = {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)}
    with tempfile.TemporaryDirectory(prefix="moekit-") as folder:
        _post(Path(folder, "work"), work)
        _check_time(deadline)
        with _running(folder, environments, show_output, fork) as processes:
            yield from _watch(processes, Path(folder), deadline)


@contextmanager
def _running(
    folder: str, environments: dict[int, dict[str, str]], show_output: bool, fork: bool
) -> Iterator[elastic.PContext]:
    arguments: tuple[str, ...] = (folder, str(os.getpid()))
    if not fork:
        arguments = ("-P", "-c", _PROGRAM, *arguments)
    try:
        with keeping_handlers():  # torch installs its own for good, even for a signal that nohup ignores
            processes = elastic.start_processes(
                name="moekit",
                entrypoint=main if fork else sys.executable,
                args=dict.fromkeys(environments, arguments),
                envs=environments,
                logs_specs=elastic.DefaultLogsSpecs(folder, elastic.Std.NONE if show_output else elastic.Std.ALL),
                start_method="fork",  # which is only for a function
            )
    except elastic.SignalException as error:
        raise Stopped(error.sigval) from None
    try:
        yield processes
    finally:
        for pid in processes.pids().values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)  # with its children, such as a checkpoint's writers
        with quietly(logging.ERROR):
            processes.close(signal.SIGKILL)


def _watch(processes: elastic.PContext, folder: Path, deadline: float) -> Iterator:
    number = 0
    while True:
        error = _read(folder / "error")
        # An error may be only the complaint that a peer has gone, so a death gets time to show.
        with quietly(logging.ERROR):  # torch's account of a failure would bury the cause
            ended = processes.wait(5 * _POLL_SECONDS if error else _POLL_SECONDS, _POLL_SECONDS)
        while (result := folder / f"result-{number}").exists():
            yield _read(result)
            number += 1
        if ended:
            _check_exits(ended, folder)
            return
        if error:
            raise RankFailed(**error)
        _check_time(deadline)


def _check_exits(ended: RunProcsResult, folder: Path) -> None:
    """torch lists the rank that died before those that it then ended. A rank may also quit early with status 0."""
    exit_codes = [(rank, failure.exitcode) for rank, failure in ended.failures.items()]
    exit_codes += [(rank, 0) for rank in ended.stdouts if not _read(folder / f"finished-{rank}")]
    if exit_codes:
        rank, exit_code = exit_codes[0]
        last_words = _last_line(ended.stderrs[rank]) or _last_line(ended.stdouts[rank])
        raise RankFailed(rank, _read(folder / f"activity-{rank}"), last_words, exit_code=exit_code)


def _last_line(log: str) -> str:
    text = Path(log).read_text(encoding="utf-8", errors="replace") if log else ""
    return text.strip().rpartition("\n")[2][:300]


def _check_time(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise TimeoutError("time ran out")


# On the ranks.


@dataclass(frozen=True)
class Worker:
    """What the work knows of the rank that it runs on."""

    rank: int
    world_size: int
    folder: Path  # shared by the ranks, which can meet through a `FileStore` in it

    def announce(self, activity: str) -> None:
        """Name what the rank is doing, for the error message if it fails."""
        _post(self.folder / f"activity-{self.rank}", activity)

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


def _post(path: Path, value: object) -> None:
    """A reader finds the whole value or none."""
    draft = path.with_name(f"draft-{os.getpid()}")
    draft.write_bytes(pickle.dumps(value))
    draft.replace(path)


def _read(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None


def main(folder: str, launcher_pid: str) -> None:
    gc.freeze()  # or the collector would walk all that is imported, and so copy it in a fork
    _detach()
    threading.Thread(target=_die_with, args=(int(launcher_pid),), daemon=True).start()
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    worker = Worker(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(folder))
    try:
        work = _read(worker.folder / "work")
        for number, result in enumerate(work(worker) or ()):
            if worker.rank == 0:
                _post(worker.folder / f"result-{number}", result)
        _post(worker.folder / f"finished-{worker.rank}", True)
    except Exception as error:
        with suppress(OSError):  # the output may be the very cause
            sys.stdout.flush()
        failure = RankFailed(worker.rank, _read(worker.folder / f"activity-{worker.rank}"), one_line(error))
        if not isinstance(error, RunError):
            failure.message = f"{type(error).__name__}: {failure.message}"
            failure.traceback = traceback.format_exc()
        if not (worker.folder / "error").exists():  # the first is the cause
            _post(worker.folder / "error", vars(failure))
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
