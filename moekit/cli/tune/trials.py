"""The work of the process that has the GPU: compile, check and time each candidate."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import Worker
from moekit.io.messages import RunError, one_line
from moekit.kernels.triton.tiles import Tile, Tiling

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Trial(NamedTuple):
    gemm: str  # a field of `Tiling`
    tile: Tile

    @property
    def tiling(self) -> Tiling:
        """The other GEMMs do not run."""
        return Tiling(*[self.tile] * len(Tiling._fields))


class Outcome(NamedTuple):
    trial: Trial
    seconds: float | None  # None for a candidate that cannot be used
    reason: str = ""


def run_trials(
    workload: Workload, gated: bool, device: torch.device, trials: Sequence[Trial], worker: Worker
) -> Iterator[Outcome]:
    """An outcome for each trial, in order. Nothing compiles while a candidate is timed."""
    # These import Triton, which decides as it loads whether to interpret.
    from moekit.cli.tune.problem import Problem
    from moekit.kernels.triton.portable import compiling_in_parallel

    try:
        problem = Problem(workload, gated, device)
        threads = len(os.sched_getaffinity(0))
        for start in range(0, len(trials), threads):
            batch = [(trial, problem.gemm(trial.gemm, trial.tiling)) for trial in trials[start : start + threads]]
            with compiling_in_parallel(threads):
                for _, gemm in batch:
                    gemm()
            for trial, gemm in batch:
                worker.announce("a candidate")
                yield _outcome(trial, partial(problem.check, trial.gemm, trial.tiling), gemm, device)
    except torch.OutOfMemoryError:
        worker.announce("memory")
        raise RunError(f"{workload.name} does not fit in the GPU's free memory. Raise --ep, or lower -T.") from None


def _outcome(trial: Trial, check: Callable[[], None], gemm: Callable[[], object], device: torch.device) -> Outcome:
    try:
        check()
        return Outcome(trial, _seconds(gemm, device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, ptxas and the driver have no common class
        if device.type == "cuda":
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
