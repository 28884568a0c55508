"""Measure moekit's default back end against each of its targets, and exit with an error unless it meets them all.

The verdicts go to stdout as a Markdown table, and the full tables behind them to stderr.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import gpu_targets
from benchmarks.train_step import step_seconds
from benchmarks.verdicts import DEFAULT, TABLE_HEAD, NotMeasured, Verdict, at_least, at_most, measured, table_line
from moekit.cli.bench import report
from moekit.cli.bench.contenders import choose_contenders
from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.contenders.stock import Swapped
from moekit.cli.bench.launch import run
from moekit.cli.bench.problem import check_fits
from moekit.cli.bench.results import Figures, Result, Steady
from moekit.cli.bench.workloads import Workload
from moekit.cli.machine import this_machine
from moekit.io.console import console
from moekit.io.messages import RunError

STOCK = "megatron-sequential"
RIVALS = ("megatron", "transformers", "liger", "sonicmoe", "bmm")
AS_MEGATRONS_LAYER = Contender("moekit-in-megatron", "moekit", Swapped)  # even for the plain duty


def as_judged(figures: Figures) -> Figures | Steady:
    """A GPU's steps are also timed in a queue, as they run in training."""
    return figures.steady or figures


def training_speed(result: Result, speedup: float, share: float) -> Iterator[Verdict]:
    for name in (STOCK, "transformers", "bmm"):
        measured(result, name)
    ours = as_judged(measured(result).with_backward)
    yield at_least("Speed-up over Megatron and transformers", ours.speedup, speedup)
    yield at_least("Share of the bound", ours.share_of_bound, share)
    if result.device == "cuda":
        yield at_least(
            "Speed-up over Liger", as_judged(measured(result, "liger").with_backward).seconds / ours.seconds, 1
        )


def speed_up(result: Result, least: float, name: str | None = None) -> Iterator[Verdict]:
    for rival in (STOCK, "transformers"):
        measured(result, rival)
    yield at_least("Speed-up over Megatron and transformers", measured(result, name).with_backward.speedup, least)


def training_step() -> Iterator[Verdict]:
    seconds = step_seconds()
    quantity = f"A step's speed-up over stock: {seconds['moekit'] * 1e3:.1f} ms against {seconds['stock'] * 1e3:.1f}"
    yield at_least(quantity, seconds["stock"] / seconds["moekit"], 1.1)


def decoding_speed(result: Result) -> Iterator[Verdict]:
    for name in (STOCK, "transformers"):
        measured(result, name)
    best = min(row.forward.seconds for row in result.rows if row.role in ("baseline", "peer") and row.status == "ok")
    yield at_least("Forward speed-up over the fastest peer", best / measured(result).forward.seconds, 1)


def scaling(few: Result, many: Result) -> Iterator[Verdict]:
    small = measured(few)
    large = measured(many)
    yield at_most("Time, for ten times the tokens", large.with_backward.seconds / small.with_backward.seconds, 11)
    yield at_most("Held memory, for ten times the tokens", large.held_bytes / small.held_bytes, 11)
    if not small.with_backward.peak_bytes:
        raise NotMeasured("this system does not report peak memory")
    yield at_most("Peak, for ten times the tokens", large.with_backward.peak_bytes / small.with_backward.peak_bytes, 11)


def correctness(result: Result) -> Iterator[Verdict]:
    row = result.row(DEFAULT[result.device])
    yield Verdict("Output and gradients", row.reason or "right", "right", row.status == "ok")


def held_memory(result: Result) -> Iterator[Verdict]:
    yield at_most("Held for backward, MiB", measured(result).held_bytes / 2**20, 23)


def traffic(result: Result) -> Iterator[Verdict]:
    ours, stock = (measured(result, name).with_backward.sent_bytes for name in (None, STOCK))
    yield at_most("Share of Megatron's bytes", ours / stock, 0.40)


@dataclass(frozen=True)
class Target:
    name: str
    device: str
    workloads: tuple[Workload, ...]
    judge: Callable[..., Iterator[Verdict]]  # takes a result for each workload
    rivals: tuple[str, ...] = ()
    timed: bool = True
    in_megatron: bool = False  # whether to measure moekit as Megatron's layer too
    graphs: bool = False  # whether to time replays too


def all_targets() -> Iterator[Target]:
    fine = Workload("fine-64", 2048, 1024, 256, 64, 8)
    coarse = Workload("coarse", 2048, 512, 1792, 8, 2)
    finer = Workload("fine-128", 2048, 768, 192, 128, 8)
    for shape, speedup, share in ((fine, 1.5, 0.75), (finer, 1.5, 0.75), (coarse, 1.0, 0.85)):
        judge = partial(training_speed, speedup=speedup, share=share)
        for dtype in ("fp32", "bf16"):
            yield Target(f"{shape.name}-{dtype}", "cpu", (replace(shape, dtype=dtype),), judge, RIVALS)
    toy = Workload("toy", 512, 96, 128, 8, 2)  # a layer of the default `moekit train`
    judge = partial(speed_up, least=1.0, name=AS_MEGATRONS_LAYER.name)
    yield Target("toy-fp32", "cpu", (toy,), judge, RIVALS, in_megatron=True)
    medium = Workload("fine-48", 2048, 768, 192, 48, 8)
    wide = Workload("wide", 1536, 640, 1536, 8, 2)
    for shape, least in ((medium, 1.6), (wide, 1.0)):
        yield Target(f"{shape.name}-fp32", "cpu", (shape,), partial(speed_up, least=least), RIVALS)
    yield Target("train", "cpu", (), training_step)
    for shape in (fine, coarse):
        for dtype in ("fp32", "bf16"):
            one_token = replace(shape, tokens=1, dtype=dtype)
            yield Target(f"decode-{shape.name}-{dtype}", "cpu", (one_token,), decoding_speed, RIVALS)

    narrow = Workload("scaling", 2048, 512, 128, 64, 8)
    crowd = Workload("many-experts", 2048, 256, 64, 1024, 8)
    spread = Workload("traffic", 512, 1024, 16, 64, 8, "bf16", ep=8, groups=8, kept_groups=3)  # F changes no traffic
    yield Target("scaling", "cpu", tenfold(narrow), scaling)
    yield Target("many-experts", "cpu", (crowd,), correctness, timed=False)
    yield Target("held", "cpu", (replace(fine, dtype="bf16"),), held_memory, timed=False)
    yield Target("traffic", "cpu", (spread,), traffic, (STOCK,), timed=False)

    # The GPU targets are set for an H100.
    for each in gpu_targets.workloads():
        yield Target(gpu_targets.name_of(each), "cuda", (each,), gpu_targets.judge, gpu_targets.RIVALS, graphs=True)
    gpu_fine = Workload("gpu-fine", 24576, 1536, 256, 128, 8, "bf16")
    gpu_wide = Workload("gpu-wide", 32768, 4096, 1024, 64, 4, "bf16")
    for shape, speedup in ((gpu_fine, 1.5), (gpu_wide, 1.2)):
        yield Target(shape.name, "cuda", (shape,), partial(training_speed, speedup=speedup, share=0.80), RIVALS)
    yield Target("gpu-decode", "cuda", (replace(gpu_fine, tokens=1),), decoding_speed, RIVALS)
    yield Target("gpu-scaling", "cuda", tenfold(replace(gpu_fine, tokens=8192)), scaling)
    yield Target("gpu-many-experts", "cuda", (replace(crowd, dtype="bf16"),), correctness, timed=False)


def tenfold(workload: Workload) -> tuple[Workload, Workload]:
    return workload, replace(workload, tokens=10 * workload.tokens)


def select(names: list[str]) -> list[Target]:
    """A name selects every target that has it between hyphens: "fine-64-bf16", "decode" or "fp32"."""
    targets = list(all_targets())
    usable = [target for target in targets if target.device == "cpu" or torch.cuda.is_available()]

    def matching(name: str, among: list[Target]) -> list[Target]:
        exact = [target for target in among if target.name == name]
        return exact or [target for target in among if f"-{name}-" in f"-{target.name}-"]

    for name in names:
        if not matching(name, targets):
            raise RunError(f"There is no target {name!r}. Choose from {', '.join(each.name for each in targets)}.")
        if not matching(name, usable):
            raise RunError(f"{name} needs a GPU, and torch sees none.")
    return [target for target in usable if not names or any(target in matching(name, usable) for name in names)]


def measure(targets: list[Target], seconds: float) -> Iterator[tuple[Target, list[Result] | str]]:
    """Each target with its results, or with the reason that it has none.

    Targets that have the same contenders share their ranks, which are slow to start.
    """
    batches: dict[tuple, list[Target]] = {}
    for target in targets:
        try:
            for workload in target.workloads:
                check_fits(workload, target.device)
        except RunError as refusal:
            yield target, str(refusal)
            continue
        method = (target.device, target.rivals, target.timed, target.in_megatron, target.graphs)
        batches.setdefault(method, []).append(target)
    for (device, rivals, timed, in_megatron, graphs), batch in batches.items():
        workloads = [workload for target in batch for workload in target.workloads]
        contenders = [AS_MEGATRONS_LAYER] * in_megatron + choose_contenders([DEFAULT[device], *rivals])
        results = run(workloads, contenders, device, seconds if timed else 0, graphs=graphs) if workloads else iter(())
        for target in batch:
            yield target, [next(results) for _ in target.workloads]


def verdicts(target: Target, results: list[Result] | str) -> Iterator[Verdict]:
    try:
        if isinstance(results, str):
            raise NotMeasured(results)
        yield from target.judge(*results)
    except NotMeasured as error:
        yield Verdict("", str(error), "", met=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a target, or a part such as decode; default: all")
    parser.add_argument("--list", action="store_true", help="name the targets and stop")
    parser.add_argument("--seconds", type=float, default=30, help="the time to spend on timing each workload")
    parser.add_argument("--json", type=Path, help="write all results, as moekit bench does")
    options = parser.parse_args()
    targets = select(options.names)
    if options.list:
        print("\n".join(target.name for target in targets))
        return
    if options.json:
        options.json.touch()  # a bad path should fail before the work, not after it

    lines = []
    unmet: dict[str, dict[str, None]] = {}  # the targets' names, by outcome
    everything = []
    for target, results in measure(targets, options.seconds):
        for result in [] if isinstance(results, str) else results:
            report.show(result, console(stderr=True))
            console(stderr=True).print()
            everything.append(result)
        for verdict in verdicts(target, results):
            lines.append(table_line(target.name, next(iter(target.workloads), None), verdict))
            if not verdict.met:
                unmet.setdefault(verdict.outcome, {})[target.name] = None

    machines = [this_machine(device) for device in dict.fromkeys(target.device for target in targets)]
    print(*(machine.describe() for machine in machines), sep="\n")
    print("", TABLE_HEAD, *lines, sep="\n")
    if options.json:
        options.json.write_text(report.as_json(machines[-1], everything), encoding="utf-8")
    if unmet:
        raise RunError(" ".join(f"{outcome.capitalize()}: {', '.join(names)}." for outcome, names in unmet.items()))


if __name__ == "__main__":
    try:
        main()
    except (RunError, OSError) as problem:
        sys.exit(f"error: {problem}")
