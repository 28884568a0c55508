"""Results as a PNG: a line of panels for each workload, and a bar for each contender."""

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moekit.cli.bench.report import heading, number
from moekit.cli.bench.results import Result, Row
from moekit.cli.pictures import LITERAL, drawable

_COLOURS = {"moekit": "#0072b2", "baseline": "#e69f00", "peer": "#009e73", "bound": "#999999"}
_MIB = 2**-20
# A panel's title, how to read its value from a row that was measured, and the scale to the title's unit.
_PANELS: list[tuple[str, Callable, float]] = [
    ("Forward, ms", lambda row: row.forward.seconds, 1000),
    ("With backward, ms", lambda row: row.with_backward.seconds, 1000),
    ("Held for backward, MiB", lambda row: row.held_bytes, _MIB),
    ("Peak, MiB", lambda row: row.with_backward.peak_bytes, _MIB),
    ("Sent, MiB", lambda row: row.with_backward.sent_bytes, _MIB),
]


def write_chart(path: Path, machine: str, results: Sequence[Result]) -> None:
    panels = _PANELS if any(result.workload.ep > 1 for result in results) else _PANELS[:-1]
    shown = [[row for row in result.rows if row.status != "missing"] for result in results]
    heights = [0.9 + 0.28 * len(rows) for rows in shown]
    figure = Figure(figsize=(1.5 + 2.6 * len(panels), 0.5 + sum(heights)), layout="constrained")
    figure.supxlabel(
        textwrap.fill(drawable(f"Shorter is better. {machine}"), 160), fontsize=8, color="#555555", **LITERAL
    )
    strips = figure.subfigures(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for strip, result, rows in zip(strips, results, shown, strict=True):
        strip.suptitle(drawable(heading(result)), fontsize=10, fontweight="bold", **LITERAL)
        all_axes = strip.subplots(1, len(panels), sharey=True)
        for axes, (title, read, scale) in zip(all_axes, panels, strict=True):
            values = [read(row) if row.status == "ok" else None for row in rows]
            _draw_panel(axes, title, rows, [value and value * scale for value in values])
        all_axes[0].set_yticks(range(len(rows)), [drawable(row.name, 40) for row in rows], fontsize=9, **LITERAL)
        all_axes[0].invert_yaxis()
    figure.savefig(path, format="png", dpi=120)


def _draw_panel(axes: Axes, title: str, rows: list[Row], values: list[float | None]) -> None:
    lengths = [value or 0 for value in values]
    bars = axes.barh(range(len(rows)), lengths, color=[_COLOURS[row.role] for row in rows])
    labels = [number(value) if row.status == "ok" else row.status for row, value in zip(rows, values, strict=True)]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_title(title, fontsize=9, loc="left")
    axes.set(xticks=[], xlim=(0, 1.25 * (max(lengths, default=0) or 1)))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
