"""The work of the process that has the GPU: compile, check and time each candidate."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch

from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import Worker
from moekit.io.messages import RunError, one_line
from moekit.kernels.experts.triton.tiles import AnyTile, HopperTile, Tiling

if TYPE_CHECKING:
    from moekit.cli.tune.problem import Problem

COMPILING = "compiling several candidates"
TRYING = "compiling and trying one candidate"
TRYING_COMPILED = "trying one compiled candidate on a GPU"
MOST_SECONDS = {COMPILING: 60, TRYING: 60, TRYING_COMPILED: 10}  # the last is short, so that a hang costs little


class Trial(NamedTuple):
    gemm: str  # a field of `Tiling`
    tile: AnyTile

    @property
    def tiling(self) -> Tiling:
        """The other GEMMs do not run."""
        return Tiling(*[self.tile] * len(Tiling._fields))

    @property
    def tilings_to_check(self) -> list[Tiling]:
        """With a clamp or interleaving, a ping-pong tile of `down_backward` runs as its cooperative twin."""
        if self.gemm == "down_backward" and isinstance(self.tile, HopperTile) and self.tile.pingpong:
            return [self.tiling, self._replace(tile=self.tile._replace(pingpong=False)).tiling]
        return [self.tiling]


class Outcome(NamedTuple):
    trial: Trial
    seconds: float | None  # None for a candidate that cannot be used
    reason: str = ""


def run_trials(
    workload: Workload, gated: bool, device: torch.device, trials: Sequence[Trial], ahead: bool, worker: Worker
) -> Iterator[Outcome]:
    """An outcome for each trial, in order. Nothing compiles while a candidate is timed.

    With `ahead`, several are compiled at once before their turn. Otherwise each is compiled in its turn.
    """
    # These import Triton, which decides as it loads whether to interpret.
    from moekit.cli.tune.problem import Problem
    from moekit.kernels.launch import compiling_in_parallel

    try:
        problem = Problem(workload, gated, device)
    except torch.OutOfMemoryError:
        raise RunError(f"{workload.name} does not fit in the GPU's free memory. Raise --ep, or lower -T.") from None
    threads = len(os.sched_getaffinity(0))
    for start in range(0, len(trials), threads):
        batch = trials[start : start + threads]
        if ahead:
            with limited(worker, COMPILING), compiling_in_parallel(threads):
                for trial in batch:
                    references = [problem.reference_tiling] if isinstance(trial.tile, HopperTile) else []
                    for tiling in trial.tilings_to_check + references:
                        problem.gemm(trial.gemm, tiling)()
        for trial in batch:
            with limited(worker, TRYING_COMPILED if ahead and device.type == "cuda" else TRYING):
                outcome = try_one(trial, problem)
            yield outcome


@contextmanager
def limited(worker: Worker, activity: str) -> Iterator[None]:
    """The alarm ends this process, even while it waits for a kernel that hangs."""
    worker.announce(activity)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(MOST_SECONDS[activity])
    yield
    signal.alarm(0)


def try_one(trial: Trial, problem: "Problem") -> Outcome:
    try:
        for tiling in trial.tilings_to_check:
            problem.check(trial.gemm, tiling)
            if isinstance(trial.tile, HopperTile):
                problem.check_at_full_size(trial.gemm, tiling)
        return Outcome(trial, _seconds(problem.gemm(trial.gemm, trial.tiling), problem.device))
    except Exception as error:  # Triton's compiler, ptxas and the driver have no common class
        if problem.device.type == "cuda":
            torch.cuda.synchronize()  # raises if the fault has broken the context, which then needs a new process
        return Outcome(trial, None, f"{type(error).__name__}: {one_line(error)[-200:]}")


def _seconds(gemm: Callable[[], object], device: torch.device) -> float:
    """On a GPU, from replays of a CUDA graph, which leave the host's time out."""
    if device.type == "cuda":
        from triton.testing import do_bench_cudagraph

        return do_bench_cudagraph(gemm, return_mode="median") / 1000
    start = time.perf_counter()
    gemm()
    return time.perf_counter() - start
