"""Results on a terminal, as plain text and as JSON."""

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from moekit.cli.bench import tables
from moekit.cli.bench.results import Result, Row
from moekit.io.messages import printable

if TYPE_CHECKING:
    from moekit.cli.bench.machine import Machine

FORMAT_VERSION = 1
_LEGEND = (
    "Speed-up is against the fastest of Megatron and transformers. Of bound is the time of bmm over the row's.\n"
    "Held is what forward keeps for backward. Peak and sent are for forward with backward."
)
_STEADY_LEGEND = (
    "The first table times single steps from an idle device. Queued steps follow each other without a wait.\n"
    "Host is how long a queued step's call takes. Graph is a CUDA graph's replay, which leaves the host out."
)
_STYLES = {"missing": "dim", "failed": "yellow", "wrong": "bold red"}
_UNLIMITED = 1000  # columns


def show(result: Result, console: Console) -> None:
    console.print(Text(heading(result), style="bold"), soft_wrap=True)
    _print_table(tables.single_steps(result), console)
    for row in result.rows:
        if row.status != "ok":
            _print_note(result, row, f"{row.status}: {row.reason}", _STYLES[row.status], console)
    for table in (tables.steady_state(result), *map(tables.kernels, result.rows)):
        if table.row_count:
            console.print()
            _print_table(table, console)
    gaps = [(row, gap) for row in result.rows for gap in _gaps(row)]
    if gaps:
        console.print()
    for row, gap in gaps:
        _print_note(result, row, gap, "dim", console)


def legend(results: Sequence[Result]) -> str:
    has_steady_state = any(tables.steady_state(result).row_count for result in results)
    return f"{_LEGEND}\n{_STEADY_LEGEND}" if has_steady_state else _LEGEND


def as_text(result: Result) -> str:
    """What `show` prints, without colours."""
    text = io.StringIO()
    show(result, Console(file=text, color_system=None, force_jupyter=False))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def as_json(machine: "Machine", results: Sequence[Result]) -> str:
    document = {"format": FORMAT_VERSION, "machine": asdict(machine), "results": [asdict(each) for each in results]}
    return json.dumps(document, indent=2) + "\n"


def heading(result: Result) -> str:
    where = "GPU" if result.device == "cuda" else f"{result.threads} thread{'s' * (result.threads > 1)}"
    each = " a rank" if result.workload.ep > 1 else ""
    return f"{result.workload.describe()} (busiest expert {result.busiest_expert:.1f}× the mean), {where}{each}"


def _print_table(table: Table, console: Console) -> None:
    """It keeps its full width in a narrow terminal, since a cropped figure would mislead."""
    if table.row_count:
        for line in console.render_lines(table, console.options.update_width(_UNLIMITED), pad=False):
            console.print(Text.assemble(*((part.text, part.style or "") for part in line)), soft_wrap=True)


def _print_note(result: Result, row: Row, note: str, style: str, console: Console) -> None:
    name_width = max(len(each.name) for each in result.rows)
    console.print(Text(printable(f"{row.name:{name_width}}  {note}"), style=style), soft_wrap=True)


def _gaps(row: Row) -> Iterator[str]:
    """Why a measured contender lacks a replay or a profile. Where forward lacks one, that is reason enough."""
    if row.forward and row.with_backward:
        for what, forward, both in (
            ("graph", row.forward.replay, row.with_backward.replay),
            ("profile", row.forward.profile, row.with_backward.profile),
        ):
            if forward and forward.reason:
                yield f"no {what}: {forward.reason}"
            elif both and both.reason:
                yield f"no {what} with backward: {both.reason}"
