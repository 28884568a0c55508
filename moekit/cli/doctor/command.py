"""`moekit doctor`."""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from moekit.cli.bench.workloads import make_workload
from moekit.io.console import console
from moekit.io.messages import RunError, printable

_SECONDS_FOR_CHECKS = 210
_SECONDS_FOR_TIMING = 2
_SECONDS_IN_ALL = 280


def doctor(
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="auto uses a GPU, if there is one.")] = "auto",
    bench: Annotated[bool, typer.Option(help="End with a short benchmark.")] = True,
    only: Annotated[str, typer.Option(metavar="TEXT", help="Only the checks whose names have this text.")] = "",
) -> None:
    """Check the kernels and back ends on this machine, and print a report to paste into a bug."""
    deadline = time.monotonic() + _SECONDS_IN_ALL
    # These import torch, which takes seconds.
    from moekit.cli import machine
    from moekit.cli.bench import launch, report
    from moekit.cli.bench.contenders import choose_contenders
    from moekit.cli.doctor.checks import examine

    chosen = machine.choose_device(device, 1)
    here = machine.this_machine(chosen)
    failed = []
    _say(f"{here.describe()}\n{here.system}")
    if chosen == "cpu":
        _say("No GPU is in use, so Triton's kernels are interpreted. That says nothing about how they run on one.")
    _say("")
    for name, status, reason, seconds in examine(chosen, _SECONDS_FOR_CHECKS, only):
        took = "" if seconds is None else f"{seconds:.1f} s"
        _say(f"{status:8}{name:54}{took:>8}  {reason}".rstrip())
        failed += [name] * (status == "FAILED")

    if bench:
        workload = make_workload("olmoe", chosen, tokens=256 if chosen == "cpu" else 4096)
        contenders = choose_contenders(["moekit", "transformers", "bmm"])  # none of which imports Megatron
        try:
            (result,) = launch.run([workload], contenders, chosen, _SECONDS_FOR_TIMING, deadline)
            _say(f"\n{report.as_text(result)}")
            failed += [row.name for row in result.rows if row.role == "moekit" and row.status in ("wrong", "failed")]
        except RunError as error:
            _say(f"\nFAILED  benchmark: {error}")
            failed.append("benchmark")
    if failed:
        raise RunError(f"{len(failed)} failed: {'; '.join(failed)}.")
    _say("\nNothing failed.")


def _say(text: str) -> None:
    """The report may be made public, so paths in it do not name the user."""
    home = str(Path.home())
    console().print(printable(text.replace(f"{home}/", "~/") if home != "/" else text))
