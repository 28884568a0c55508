"""Run benchmarks, in processes of their own.

A contender can take its process with it: killed for memory, stuck in a collective, or with a broken CUDA
context. So any crash ends the ranks, and new ones repeat the workload without that contender.
A crash in one of the extras costs only that figure: the new ranks go on with the next.
"""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path

import torch

from moekit.cli.bench import extras
from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.contest import Contest
from moekit.cli.bench.extras import Extra, Task
from moekit.cli.bench.problem import check_fits
from moekit.cli.bench.results import Result
from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import RankFailed, Worker, join_group, launch
from moekit.io.messages import RunError, one_line

_ENVIRONMENT = {
    "TRITON_INTERPRET": "0",
    "TRITON_F32_DEFAULT": "ieee",  # fp32 means fp32 for everyone, and not TF32
    "NVIDIA_TF32_OVERRIDE": "0",
}


@dataclass
class Job:
    """What is left to measure, and how. New ranks take it up from a copy."""

    pending: list[Workload]
    contenders: Sequence[Contender]
    device: str
    seconds: float
    steady: bool
    extras: list[Extra]
    # These two are about the first pending workload.
    crashes: dict[str, str] = field(default_factory=dict)  # the reasons, by contender
    result: Result | None = None  # once its contest is over

    def next_batch(self) -> list[Workload]:
        """The workloads that one set of ranks can measure."""
        if "profile" in self.extras and self.device == "cuda":
            return self.pending[:1]  # the profiler would slow the launches of the next
        return list(takewhile(lambda workload: workload.ep == self.pending[0].ep, self.pending))

    def extras_left(self) -> list[Task]:
        return extras.remaining(self.result, self.extras) if self.result else []

    def next_workload(self) -> None:
        del self.pending[0]
        self.crashes = {}
        self.result = None


def run(
    workloads: Sequence[Workload],
    contenders: Sequence[Contender],
    device: str,
    seconds: float,
    deadline: float = math.inf,
    *,
    steady: bool | None = None,
    graphs: bool = False,
    kernels: bool = False,
) -> Iterator[Result]:
    """Yield each workload's result as it is ready. `seconds` is the time to spend on timing each.

    `steady` also times queued steps, and by default does so on a GPU. `graphs` times CUDA graph replays, and
    `kernels` profiles.

    Raises `RunError` at once if a workload cannot fit in memory, and later if `time.monotonic()` passes `deadline`.
    """
    for workload in workloads:
        check_fits(workload, device)
    steady = device == "cuda" if steady is None else steady
    wanted: dict[Extra, bool] = {"replay": graphs, "profile": kernels}  # in this order: a profile spoils later timing
    job = Job(list(workloads), contenders, device, seconds, steady, [extra for extra in wanted if wanted[extra]])
    return _supervise(job, deadline)


def _supervise(job: Job, deadline: float) -> Iterator[Result]:
    environment = _ENVIRONMENT | ({"CUDA_VISIBLE_DEVICES": ""} if job.device == "cpu" else {})
    while job.pending:
        batch = job.next_batch()
        results = launch(partial(_measure, job), batch[0].ep, environment=environment, deadline=deadline)
        try:
            with closing(results):
                for _ in batch:  # how the ranks leave after that does not matter
                    while job.result is None or job.extras_left():
                        job.result = next(results)
                    yield job.result
                    job.next_workload()
        except RankFailed as crash:
            if job.result:
                extras.give_up(job.extras_left(), str(crash))
                if not job.extras_left():
                    yield job.result
                    job.next_workload()
            elif crash.activity:
                job.crashes[crash.activity] = str(crash)
            else:
                raise RunError(f"{job.pending[0].name} could not be measured: {crash}.") from None
        except TimeoutError as error:
            raise RunError(f"{job.pending[0].name} could not be measured: {error}.") from None


def _measure(job: Job, worker: Worker) -> Iterator[Result]:
    """The work of each rank."""
    with suppress(OSError):  # if memory runs out, the kernel should end this process and not the user's others
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        rank = join_group(worker.rank, worker.world_size, job.device, worker.folder / "store")
        for workload in job.next_batch():
            for result in _stages(job, Contest(workload, rank, worker.announce)):
                yield result
                rank.gather(None)  # no rank goes on to fail, or leaves, before this result is posted
            job.next_workload()
            gc.collect()
    except Exception as error:
        text = one_line(error)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
            raise RunError("ran out of memory") from None
        raise RunError(f"{type(error).__name__}: {text:.300}") from None


def _stages(job: Job, contest: Contest) -> Iterator[Result]:
    """Yields the workload's result after its contest, and again after each of its extras."""
    if job.result is None:
        job.result = contest.run(job.contenders, job.seconds, job.steady, job.crashes)
        yield job.result
    by_name = {each.name: each for each in job.contenders}
    for task in job.extras_left():
        gc.collect()  # the last contender's gradients and graph may be most of the memory
        extras.carry_out(task, by_name[task.contender], contest.problem, contest.reference)
        yield job.result
