"""Run benchmarks, in processes of their own.

A contender can take its process with it: killed for memory, stuck in a collective, or with a broken CUDA
context. So any crash ends the ranks, and new ones repeat the workload without that contender.
"""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path

import torch

from moekit.cli.bench.contenders import choose_contenders
from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.job import Job, Mailbox
from moekit.cli.bench.machine import check_fits, choose_device
from moekit.cli.bench.results import Result, Row
from moekit.cli.bench.workloads import Workload, from_preset
from moekit.io.messages import RunError


def run(
    workloads: Sequence[Workload],
    contenders: Sequence[Contender] | None = None,
    device: str = "auto",
    seconds: float = 10.0,
    deadline: float = math.inf,
) -> Iterator[Result]:
    """Yield each workload's result as it is ready. `seconds` is the time to spend on timing each.

    Raises `RunError` at once if there are too few GPUs, or if a workload cannot fit in memory, and later
    if `time.monotonic()` passes `deadline`.
    """
    device = choose_device(device, max(workload.ep for workload in workloads))
    for workload in workloads:
        check_fits(workload, device)
    chosen = choose_contenders() if contenders is None else list(contenders)
    return _run(list(workloads), chosen, device, seconds, deadline)


def quick_bench(device: str = "auto", seconds: float = 2.0, deadline: float = math.inf) -> Result:
    """moekit's back ends, transformers and the bound on one small workload. It does not import Megatron."""
    device = choose_device(device, 1)
    workload = from_preset("olmoe", device, tokens=256 if device == "cpu" else 4096)
    (result,) = run([workload], choose_contenders(["moekit", "transformers", "bmm"]), device, seconds, deadline)
    return result


class _Crash(Exception):
    def __init__(self, contender: str, reason: str) -> None:
        self.contender, self.reason = contender, reason


def _run(
    pending: list[Workload], contenders: list[Contender], device: str, seconds: float, deadline: float
) -> Iterator[Result]:
    crashes: dict[str, str] = {}  # in the first pending workload
    while pending:
        batch = list(takewhile(lambda workload: workload.ep == pending[0].ep, pending))
        threads = max(torch.get_num_threads() // batch[0].ep, 1)
        try:
            for result in _run_ranks(Job(batch, contenders, frozenset(crashes), device, threads, seconds), deadline):
                for place, each in enumerate(contenders):
                    if each.name in crashes:
                        result.rows.insert(place, Row(each.name, each.role, "failed", crashes.pop(each.name)))
                pending.pop(0)
                yield result
        except _Crash as crash:
            if not crash.contender:
                raise RunError(f"{pending[0].name} could not be measured: {crash.reason}.") from None
            crashes[crash.contender] = crash.reason


def _run_ranks(job: Job, deadline: float) -> Iterator[Result]:
    with ExitStack() as cleanup:
        mailbox = Mailbox(Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="moekit-"))))
        mailbox.job.write_bytes(pickle.dumps(job))
        processes = []
        for rank in range(job.ep):
            command = [sys.executable, "-P", "-m", "moekit.cli.bench.worker", str(mailbox.folder), str(rank)]
            log = cleanup.enter_context(mailbox.log(rank).open("wb"))
            process = subprocess.Popen(command, env=_environment(job), stdin=subprocess.PIPE, stdout=log, stderr=log)
            processes.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        for number in range(len(job.workloads)):
            yield _wait_for(number, processes, mailbox, deadline)


def _environment(job: Job) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),  # with -P, ranks import what this process does
        "OMP_NUM_THREADS": str(job.threads),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "TRITON_INTERPRET": "0",
        "TRITON_F32_DEFAULT": "ieee",  # fp32 means fp32 for everyone, and not TF32
        "NVIDIA_TF32_OVERRIDE": "0",
        **({"CUDA_VISIBLE_DEVICES": ""} if job.device == "cpu" else {}),
    }


def _wait_for(number: int, processes: list[subprocess.Popen], mailbox: Mailbox, deadline: float) -> Result:
    while True:
        ended = {rank: process.returncode for rank, process in enumerate(processes) if process.poll() is not None}
        if result := mailbox.result(number):
            return result
        if ended:
            raise _first_cause(ended, mailbox)
        if time.monotonic() > deadline:
            raise _Crash("", "time ran out")
        time.sleep(0.1)


def _first_cause(exit_codes: dict[int, int], mailbox: Mailbox) -> _Crash:
    """The others fail because the first has gone, so a silent death comes first, and then the earliest report."""

    def reported_at(rank: int) -> int:
        return mailbox.failure(rank).stat().st_mtime_ns if mailbox.failure(rank).exists() else 0

    rank = min(exit_codes, key=reported_at)
    contender, code = _read(mailbox.running(rank)), exit_codes[rank]
    if code < 0:
        hint = ", probably for want of memory" if code == -signal.SIGKILL else ""
        return _Crash(contender, f"killed by {signal.Signals(-code).name}{hint}")
    last_words = _read(mailbox.log(rank)).rpartition("\n")[2]
    return _Crash(contender, _read(mailbox.failure(rank)) or f"exited with status {code} {last_words:.300}".strip())


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace").strip() if path.exists() else ""
