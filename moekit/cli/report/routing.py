"""The report of a watched job: each figure over the steps and by layer, and the layers that need attention."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, Formatter, MaxNLocator, PercentFormatter, ScalarFormatter

from moekit.cli.pictures import LITERAL, drawable, name_report, save_report
from moekit.io.figures import DEAD, TITLES, by_layer, of_model, short
from moekit.io.routing_log import Record, read_records

_UNITS = {
    "max_expert_load": "routes over the mean expert's",
    "max_rank_load": "routes over the mean rank's",
    "dead_experts": f"under {DEAD:g}× an even load",
    "dropped_share": "share of the routes",
    "bytes_sent": "per step, by all ranks",
}
# From the best value that there can be, and wide enough that a healthy job's noise does not fill a panel.
_NARROWEST_SCALES = {"max_expert_load": (1, 2), "max_rank_load": (1, 1.5), "dropped_share": (0, 0.01)}
_MOST_NAMED = 6
_MOST_COLUMNS = 600  # of a map, which has about as many pixels


def write_routing_report(folder: Path) -> list[str]:
    """Draw `folder`/report.png, and return the findings as lines of text."""
    records = read_records(folder)
    names = list(dict.fromkeys(name for record in records for name in record.layers))
    steps = np.array([record.step for record in records], dtype=float)

    picture = Figure(figsize=(13, 13), layout="constrained")
    name_report(picture, folder)
    panels = picture.subplots(len(TITLES), 2, sharex=True, width_ratios=(2, 3))
    for figure, (curves, heat_map) in zip(TITLES, panels, strict=True):
        columns = [by_layer(record.layers, figure) for record in records]
        grid = np.array([[column.get(name, np.nan) for column in columns] for name in names], dtype=float)
        curves.set_title(f"{TITLES[figure].capitalize()}: {_UNITS[figure]}", loc="left")
        if np.isnan(grid).all():
            _draw_nothing(curves, heat_map)
        else:
            _draw_curves(curves, figure, steps, grid)
            _draw_map(heat_map, figure, np.append(steps[0] - records[0].num_steps, steps), grid, names)
    for axes in panels[-1]:
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return [*_findings(records[-1]), f"Report: {save_report(picture, folder)}"]


def _findings(last: Record) -> list[str]:
    lines = [f"In {last.span('step')}:"]
    for figure, whole in of_model(last.layers).items():
        ranked = sorted(by_layer(last.layers, figure).items(), key=lambda item: -item[1])
        worst = [f"{name} ({short(figure, value)})" for name, value in ranked[:_MOST_NAMED] if value]
        where = f" Highest in layers {', '.join(worst)}." if worst and len(ranked) > 1 else ""
        lines.append(f"{TITLES[figure].capitalize()}, {_UNITS[figure]}: {short(figure, whole)}.{where}")
    return lines


def _draw_nothing(*panels: Axes) -> None:
    for axes in panels:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "not recorded", ha="center", va="center", color="gray", transform=axes.transAxes)


def _draw_curves(axes: Axes, figure: str, steps: np.ndarray, grid: np.ndarray) -> None:
    known = np.ma.masked_invalid(grid)
    marker = "." if len(steps) < 30 else ""
    axes.plot(steps, known.max(0), linewidth=1, marker=marker, clip_on=False, color="C3", label="highest layer")
    axes.plot(steps, known.mean(0), linewidth=1, marker=marker, clip_on=False, color="C0", label="mean over layers")
    low, high = _limits(figure, grid)
    axes.set_ylim(low - (high - low) * 0.03, high + (high - low) * 0.08)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=figure in ("dead_experts", "bytes_sent")))
    axes.yaxis.set_major_formatter(_formatter(figure))
    axes.grid(alpha=0.3)
    axes.legend(loc="best", fontsize="small")


def _draw_map(axes: Axes, figure: str, edges: np.ndarray, grid: np.ndarray, names: list[str]) -> None:
    """`edges` are the steps between the columns of `grid` [layers, records]."""
    low, high = _limits(figure, grid)
    starts = np.arange(0, grid.shape[1], math.ceil(grid.shape[1] / _MOST_COLUMNS))
    peaks = np.fmax.reduceat(grid, starts, axis=1)  # so that a short spike in a long job still shows
    rows = np.arange(len(names) + 1) - 0.5
    colors = "YlOrRd"
    if figure == "bytes_sent":  # which are no fault, and are far from zero in every layer
        colors = "Blues"
        low = 0.9 * float(np.nanmin(grid))
    mesh = axes.pcolormesh(np.append(edges[starts], edges[-1]), rows, peaks, cmap=colors, vmin=low, vmax=high)
    ticks = MaxNLocator(5, integer=figure in ("dead_experts", "bytes_sent"))
    axes.figure.colorbar(mesh, ticks=ticks, format=_formatter(figure), pad=0.01)
    shown = range(0, len(names), math.ceil(len(names) / 8))
    axes.set_yticks(shown, [drawable(names[row], 40) for row in shown], **LITERAL)
    axes.set_ylabel("layer")
    axes.invert_yaxis()


def _limits(figure: str, grid: np.ndarray) -> tuple[float, float]:
    low, high = _NARROWEST_SCALES.get(figure, (0, 1))
    return low, max(high, float(np.nanmax(grid)))


def _formatter(figure: str) -> Formatter:
    if figure == "dropped_share":
        return PercentFormatter(1)
    return EngFormatter("B") if figure == "bytes_sent" else ScalarFormatter(useOffset=False)
