"""Which candidates are tried, in what order, and which of them win."""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, zip_longest

import torch

from moekit.cli.launcher import RankFailed, Worker, launch
from moekit.cli.tune.trials import COMPILING, MOST_SECONDS, Outcome, Trial
from moekit.io.messages import RunError
from moekit.kernels.experts.triton.tiles import ROW_GEMMS, AnyTile, Tile, Tiling, worth_trying
from moekit.kernels.experts.triton.tuned import Entry

MARGIN = 0.02  # by which a candidate has to beat the default, since less may be noise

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
