"""Start ranks on this machine, and watch them. `train`, `bench`, `doctor` and `tune` all do so through `launch`.

torch's elastic agent starts and stops its workers with `start_processes`, and so does this. The agent's own loop
blocks until the end, so it could neither pass results on nor keep a deadline.
"""

import logging
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch.distributed.elastic import multiprocessing as elastic
from torch.distributed.elastic.multiprocessing.api import RunProcsResult

from moekit.cli.launcher.worker import PROGRAM, Worker, main, post, read
from moekit.cli.signals import Stopped, keeping_handlers
from moekit.io.messages import quietly

Result = TypeVar("Result")

_POLL_SECONDS = 0.1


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
    work: Callable[[Worker], Iterable[Result] | None],
    world_size: int,
    *,
    threads: int | None = None,
    environment: Mapping[str, str] | None = None,
    deadline: float = math.inf,
    show_output: bool = False,
    fork: bool = False,
) -> Generator[Result, None, None]:
    """Call `work` on each of `world_size` ranks, and yield what it yields on rank 0, as each is ready.

    `work` is pickled: a module's function, or a `partial` of one. `threads` is for each rank, and by default they
    share this process's. No rank outlives the iterator, or this process.

    With `fork` the ranks are copies of this process, which spares them seconds of imports. It must not have used
    CUDA or torch's threads, and `environment` comes too late for what it has imported.

    Raises `RankFailed` for the first cause of a failure, and `TimeoutError` once `time.monotonic()`
    passes `deadline`.
    """
    threads = threads or max(torch.get_num_threads() // world_size, 1)
    shared = _environment(world_size, threads) | dict(environment or {})
    environments = {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)}
    with tempfile.TemporaryDirectory(prefix="moekit-") as folder:
        post(Path(folder, "work"), work)
        _check_time(deadline)
        with _running(folder, environments, show_output, fork) as processes:
            yield from _watch(processes, Path(folder), deadline)


def _environment(world_size: int, threads: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "OMP_NUM_THREADS": str(threads),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTHONPATH": os.pathsep.join(sys.path),  # with -P, ranks import what this process does
    }


@contextmanager
def _running(
    folder: str, environments: dict[int, dict[str, str]], show_output: bool, fork: bool
) -> Iterator[elastic.PContext]:
    arguments: tuple[str, ...] = (folder, str(os.getpid()))
    if not fork:
        arguments = ("-P", "-c", PROGRAM, *arguments)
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
        error = read(folder / "error")
        # An error may be only the complaint that a peer has gone, so a death gets time to show.
        with quietly(logging.ERROR):  # torch's account of a failure would bury the cause
            ended = processes.wait(5 * _POLL_SECONDS if error else _POLL_SECONDS, _POLL_SECONDS)
        while (result := folder / f"result-{number}").exists():
            yield read(result)
            number += 1
        if ended:
            _check_exits(ended, folder)
            return
        if error:
            rank, message, traceback = error
            raise RankFailed(rank, read(folder / f"activity-{rank}"), message, traceback)
        _check_time(deadline)


def _check_exits(ended: RunProcsResult, folder: Path) -> None:
    """torch lists the rank that died before those that it then ended. A rank may also quit early with status 0."""
    exit_codes = [(rank, failure.exitcode) for rank, failure in ended.failures.items()]
    exit_codes += [(rank, 0) for rank in ended.stdouts if not read(folder / f"finished-{rank}")]
    if exit_codes:
        rank, exit_code = exit_codes[0]
        last_words = _last_line(ended.stderrs[rank]) or _last_line(ended.stdouts[rank])
        raise RankFailed(rank, read(folder / f"activity-{rank}"), last_words, exit_code=exit_code)


def _last_line(log: str) -> str:
    text = Path(log).read_text(encoding="utf-8", errors="replace") if log else ""
    return text.strip().rpartition("\n")[2][:300]


def _check_time(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise TimeoutError("time ran out")
