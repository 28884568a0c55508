"""One run of the tuner, as its user sees it: progress, the table of before and after, and the stored winners."""

from dataclasses import replace
from functools import partial

import torch
from rich.table import Table

from moekit.cli.bench.problem import DTYPES, check_fits
from moekit.cli.bench.workloads import Workload
from moekit.cli.tune import search, store
from moekit.cli.tune.search import Trial
from moekit.io.console import console
from moekit.io.messages import RunError, printable
from moekit.kernels.backends import why_no_triton
from moekit.kernels.experts.triton import tiles, tuned
from moekit.kernels.experts.triton.choice import rows_per_expert


def choose_device() -> torch.device:
    cpu = torch.device("cpu")
    if not why_no_triton(cpu):  # Triton has been told to interpret
        return cpu
    device = torch.device("cuda", 0) if torch.cuda.is_available() else cpu
    if reason := why_no_triton(device):
        raise RunError(f"moekit tune {reason}.")
    return device


def tune_workload(workload: Workload, gated: bool, device: torch.device, deadline: float) -> None:
    local = workload.local_experts  # the GPU holds only one rank's
    check_fits(replace(workload, experts=local, ep=1, top_k=min(workload.top_k, local)), device.type)
    dtype = DTYPES[workload.dtype]
    load = rows_per_expert(workload.rows, workload.local_experts)
    key = tuned.Key.on(device, dtype, workload.hidden_size, workload.expert_size, gated, load)
    default = tiles.default_tiling(tiles.architecture(device), dtype, load)
    file = tuned.path()
    stored = store.read_for_adding(file).get(key)
    known = [default, *stored] if stored and tuned.is_offered(stored, device, dtype) else [default]
    trials = search.list_trials(known, tiles.architecture(device), dtype, load)

    out = console()
    out.print(printable(f"{key.card}, Triton {key.triton}\n{workload.describe()}, {load} rows per expert\n"))
    tried = set()
    times = {}
    for outcome in search.try_all(partial(search.run_trials, workload, gated, device), trials, deadline):
        tried.add(outcome.trial)
        name = f"{len(tried)}/{len(trials)} {_name(outcome.trial)}"
        if outcome.seconds is None:
            out.print(printable(f"{name}: rejected. {outcome.reason}"), style="yellow")
        else:
            out.print(f"{name}: {_milliseconds(outcome.seconds)} ms")
            times[outcome.trial] = outcome.seconds
    cut_short_at = _name(trials[len(tried)]) if len(tried) < len(trials) else None
    best = search.winners(default, times)
    untried = {trial for tiling in known for trial in search.trials_of(tiling)} - tried
    if untried or (best is None and cut_short_at):
        raise RunError(
            f"Time ran out at {cut_short_at}, before the default and stored tiles had all been timed, "
            "so nothing changes. Raise --minutes."
        )
    if best is None:
        raise RunError("Some GEMM has no tile that works, so nothing is stored. `moekit doctor` prints a full report.")
    store.add(file, key, best)

    out.print(_before_and_after(default, best.fastest, times))
    if cut_short_at:
        progress = f"after {len(tried)} of {len(trials)} candidates"
        out.print(printable(f"Time ran out at {cut_short_at}, {progress}. A second run compiles less."))
    out.print(printable(f"Stored in {file}. A process reads it once, at its first use of the kernels."))


def _before_and_after(default: tiles.Tiling, best: tiles.Tiling, times: search.Times) -> Table:
    table = Table("GEMM", box=None, pad_edge=False)
    for heading in ("Before, ms", "After, ms", "Speed-up"):
        table.add_column(heading, justify="right")
    table.add_column("Tile")
    before = [times.get(trial) for trial in search.trials_of(default)]
    after = [times[trial] for trial in search.trials_of(best)]
    for trial, old, new in zip(search.trials_of(best), before, after, strict=True):
        table.add_row(trial.gemm, *_comparison(old, new), _describe(trial.tile))
    table.add_row("all", *_comparison(None if None in before else sum(filter(None, before)), sum(after)), style="bold")
    return table


def _comparison(before: float | None, after: float) -> tuple[str, str, str]:
    if before is None:
        return "failed", _milliseconds(after), ""
    return _milliseconds(before), _milliseconds(after), f"{before / after:.2f}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}"


def _name(trial: Trial) -> str:
    return f"{trial.gemm} {_describe(trial.tile)}"


def _describe(tile: tiles.AnyTile) -> str:
    if isinstance(tile, tiles.HopperTile):
        schedule = "ping-pong" if tile.pingpong else "cooperative"
        return f"{tile.rows}×{tile.columns}, {tile.stages} stages, Hopper {schedule}"
    kind = ", 2 per SM" if tile.registers == tiles.HALF_AN_SM else ""
    return f"{tile.rows}×{tile.columns}×{tile.inner}, {tile.stages} stages{kind}"
