"""Results as a table, as plain text and as JSON."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moekit.cli.bench.results import Figures, Result, Row
from moekit.io.messages import printable

if TYPE_CHECKING:
    from moekit.cli.bench.machine import Machine

FORMAT_VERSION = 1
LEGEND = (
    "Speed-up is against the fastest of Megatron and transformers. Of bound is the time of bmm over the row's.\n"
    "Held is what forward keeps for backward. Peak and sent are for forward with backward."
)
_STYLES = {"missing": "dim", "failed": "yellow", "wrong": "bold red"}
_UNLIMITED = 1000  # columns


def show(result: Result, console: Console) -> None:
    """The table keeps its full width in a narrow terminal, since a cropped figure would mislead."""
    console.print(Text(heading(result), style="bold"), soft_wrap=True)
    name_width = max(len(row.name) for row in result.rows)
    if any(row.status == "ok" for row in result.rows):
        table = _table(result, name_width)
        for line in console.render_lines(table, console.options.update_width(_UNLIMITED), pad=False):
            console.print(Text.assemble(*((part.text, part.style or "") for part in line)), soft_wrap=True)
    for row in result.rows:
        if row.status != "ok":
            why = printable(f"{row.name:{name_width}}  {row.status}: {row.reason}")
            console.print(Text(why, style=_STYLES[row.status]), soft_wrap=True)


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


def number(value: float | None, scale: float = 1) -> str:
    """About three significant digits, and no exponent."""
    if value is None:
        return "-"
    value *= scale
    return f"{value:,.{sum(0 < value < limit for limit in (100, 10, 1, 0.1))}f}"


def _table(result: Result, name_width: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("contender", min_width=name_width)
    headers = ["forward\nms", "TFLOP/s", "speed-\nup", "with\nbackward\nms", "TFLOP/s", "speed-\nup", "of\nbound"]
    headers += ["held\nMiB", "peak\nMiB", "sent\nMiB"]
    columns = len(headers) - (result.workload.ep == 1)
    for header in headers[:columns]:
        table.add_column(header, justify="right")
    for row in result.rows:
        if row.status == "ok":
            table.add_row(Text(row.name), *_cells(row)[:columns], style="cyan" if row.role == "moekit" else None)
    return table


def _cells(row: Row) -> list[str]:
    assert row.forward is not None
    assert row.with_backward is not None
    both = row.with_backward
    sizes = (number(size, 2**-20) for size in (row.held_bytes, both.peak_bytes, both.sent_bytes))
    return [*_speed(row.forward), *_speed(both), _ratio(both.share_of_bound), *sizes]


def _speed(figures: Figures) -> list[str]:
    return [number(figures.seconds, 1000), number(figures.tflops), _ratio(figures.speedup, "×")]


def _ratio(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:.2f}{sign}"
