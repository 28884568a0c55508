"""What each rank of a benchmark does."""

import gc
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from moekit.cli.bench import ranks
from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.contest import Contest
from moekit.cli.bench.results import Result
from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import Worker
from moekit.io.messages import RunError, one_line


@dataclass(frozen=True)
class Job:
    workloads: list[Workload]  # all with the same number of ranks
    contenders: list[Contender]
    crashed: frozenset[str]  # the contenders to leave out of the first workload
    device: str
    seconds: float


def measure(job: Job, worker: Worker) -> Iterator[Result]:
    with suppress(OSError):  # if memory runs out, the kernel should end this process and not the user's others
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        rank = ranks.join(worker.rank, worker.world_size, job.device, worker.folder / "store")
        for number, workload in enumerate(job.workloads):
            contenders = [each for each in job.contenders if number > 0 or each.name not in job.crashed]
            yield Contest(workload, rank, worker.announce).run(contenders, job.seconds)
            gc.collect()
            rank.gather(None)  # no rank goes on to fail, or leaves, before this result is posted
    except Exception as error:
        raise RunError(_explain(error)) from None


def _explain(error: Exception) -> str:
    text = one_line(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        return "ran out of memory"
    return f"{type(error).__name__}: {text:.300}"
