"""What each rank of a benchmark does."""

import gc
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from moekit.cli.bench import extras
from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.contest import Contest
from moekit.cli.bench.extras import Extra
from moekit.cli.bench.results import Result
from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import Worker
from moekit.cli.launcher.worker import join_group
from moekit.io.messages import RunError, one_line


@dataclass(frozen=True)
class Method:
    """How each workload is measured."""

    device: str
    seconds: float
    steady: bool
    extras: tuple[Extra, ...]


@dataclass(frozen=True)
class Job:
    workloads: list[Workload]  # all with the same number of ranks
    contenders: list[Contender]
    method: Method
    crashed: frozenset[str]  # the contenders to leave out of the first workload
    unfinished: Result | None  # the first workload's, if earlier ranks left only extras to do


def measure(job: Job, worker: Worker) -> Iterator[Result]:
    """Yields each workload's result after its contest, and again after each of its extras."""
    with suppress(OSError):  # if memory runs out, the kernel should end this process and not the user's others
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        rank = join_group(worker.rank, worker.world_size, job.method.device, worker.folder / "store")
        for number, workload in enumerate(job.workloads):
            contenders = [each for each in job.contenders if number > 0 or each.name not in job.crashed]
            unfinished = job.unfinished if number == 0 else None
            for result in _stages(Contest(workload, rank, worker.announce), contenders, job.method, unfinished):
                yield result
                rank.gather(None)  # no rank goes on to fail, or leaves, before this result is posted
            gc.collect()
    except Exception as error:
        raise RunError(_explain(error)) from None


def _stages(contest: Contest, contenders: list[Contender], method: Method, result: Result | None) -> Iterator[Result]:
    if result is None:
        result = contest.run(contenders, method.seconds, method.steady)
        yield result
    by_name = {each.name: each for each in contenders}
    for task in extras.remaining(result, method.extras):
        gc.collect()  # the last contender's gradients and graph may be most of the memory
        extras.carry_out(task, by_name[task.contender], contest.problem, contest.reference)
        yield result


def _explain(error: Exception) -> str:
    text = one_line(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        return "ran out of memory"
    return f"{type(error).__name__}: {text:.300}"
