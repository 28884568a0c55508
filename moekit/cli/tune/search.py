"""The search: which candidates are tried and in what order, how each is checked and timed, and which of them win."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, NamedTuple

import torch

from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import RankFailed, Worker, launch
from moekit.io.messages import RunError, one_line
from moekit.kernels.experts.triton.tiles import ROW_GEMMS, AnyTile, HopperTile, Tile, Tiling, worth_trying
from moekit.kernels.experts.triton.tuned import Entry

if TYPE_CHECKING:
    from moekit.cli.tune.problem import Problem

MARGIN = 0.02  # by which a candidate has to beat the default, since less may be noise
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


Times = Mapping[Trial, float]


def trials_of(tiling: Tiling) -> list[Trial]:
    return [Trial(gemm, tile) for gemm, tile in tiling._asdict().items()]


def list_trials(known: Sequence[Tiling], architecture: int, dtype: torch.dtype, rows_per_expert: int) -> list[Trial]:
    """The `known` tilings come first: the default, and any that is stored.

    Then the GEMMs take turns, so that a run that is cut short has served them all.
    """
    default = known[0]
    by_gemm = []
    for gemm in Tiling._fields:
        tiles = worth_trying(architecture, dtype, gemm, rows_per_expert)
        tiles.sort(key=lambda tile: tile.rows != default.up.rows)  # another height needs all four row GEMMs
        by_gemm.append([Trial(gemm, tile) for tile in tiles])
    in_turns = filter(None, chain.from_iterable(zip_longest(*by_gemm)))
    return list(dict.fromkeys([*chain(*map(trials_of, known)), *in_turns]))


def try_all(
    work: Callable[[Sequence[Trial], bool, Worker], Iterator[Outcome]], trials: Sequence[Trial], deadline: float
) -> Iterator[Outcome]:
    """The outcomes that are ready by the `deadline`. A candidate that crashes costs only itself and a new process."""
    pending = list(trials)
    compiles_ahead = True
    while pending:
        try:
            for outcome in launch(partial(work, tuple(pending), compiles_ahead), 1, deadline=deadline):
                pending.remove(outcome.trial)
                yield outcome
        except TimeoutError:
            return
        except RankFailed as crash:
            if crash.activity == COMPILING:
                compiles_ahead = False  # to learn whose fault it is
            elif crash.activity not in MOST_SECONDS:
                raise RunError(f"Tuning stopped: {_cause(crash)}") from None
            elif pending:
                yield Outcome(pending.pop(0), None, _cause(crash))


def _cause(crash: RankFailed) -> str:
    if crash.killed_by == signal.SIGALRM and crash.activity in MOST_SECONDS:
        return f"it took more than {MOST_SECONDS[crash.activity]} seconds"
    return str(crash)


def run_trials(
    workload: Workload, gated: bool, device: torch.device, trials: Sequence[Trial], ahead: bool, worker: Worker
) -> Iterator[Outcome]:
    """In the process that has the GPU: an outcome for each trial, in order. Nothing compiles while one is timed.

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


def winners(default: Tiling, times: Times) -> Entry | None:
    """The fastest tiles, with and without Hopper's own. None until every GEMM has a portable tile that works."""
    portable = _fastest(default, {trial: time for trial, time in times.items() if isinstance(trial.tile, Tile)})
    fastest = _fastest(default, times)
    return Entry(fastest if fastest.on_hopper() else portable, portable) if portable and fastest else None


def _fastest(default: Tiling, times: Times) -> Tiling | None:
    """Its row GEMMs agree on their height."""
    favoured = set(trials_of(default))

    def cost(trial: Trial) -> float:
        return times[trial] * (1 - MARGIN if trial in favoured else 1)

    def best(gemm: str, height: int) -> AnyTile | None:
        fitting = [each for each in times if each.gemm == gemm and (gemm not in ROW_GEMMS or each.tile.rows == height)]
        return min(fitting, key=cost).tile if fitting else None

    choices = [[best(gemm, height) for gemm in Tiling._fields] for height in {trial.tile.rows for trial in times}]
    whole = [Tiling._make(tiles) for tiles in choices if all(tiles)]
    return min(whole, key=lambda tiling: sum(map(cost, trials_of(tiling))), default=None)
