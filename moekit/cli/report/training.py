"""A run's report: its losses and expert load as a picture, and the experts that need attention."""

import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from moekit.cli.pictures import LITERAL, drawable, name_report, save_report
from moekit.io.figures import DEAD, OVERLOADED
from moekit.io.run_folder import read_metrics

RECENT_SHARE = 0.1  # of the steps: the load is judged on the last ones
_MOST_NAMED = 12

Steps = list[dict[str, Any]]


def write_report(folder: Path) -> list[str]:
    """Draw `folder`/report.png, and return the findings as lines of text."""
    steps = read_metrics(folder)
    counted = [step for step in steps if step.get("tokens_per_expert")]
    recent = counted[-math.ceil(len(counted) * RECENT_SHARE) :]
    loads = expert_loads(recent)
    span = f"steps {recent[0]['step']} to {recent[-1]['step']}" if recent else ""
    findings = find_trouble(loads) if loads else ["The run recorded no expert load."]

    figure = Figure(figsize=(11, 8), layout="constrained")
    panels = figure.subplot_mosaic([["loss", "balance"], ["load", "load"]])
    name_report(figure, folder)
    _draw_loss(panels["loss"], steps)
    _draw_balance(panels["balance"], steps)
    _draw_load(panels["load"], loads, span)
    caption = "\n".join(textwrap.fill(drawable(line, 600), 120) for line in findings)
    figure.supxlabel(caption, fontsize="medium", **LITERAL)
    picture = save_report(figure, folder)

    first = steps[0]
    last = steps[-1]
    summary = f"Loss {first['loss']:.3f} at step {first['step']} and {last['loss']:.3f} at step {last['step']}"
    if held_out := _series(steps, "held_out_loss")[1]:
        summary += f"; last held-out loss {held_out[-1]:.3f}"
    return [f"{summary}.", *findings, f"Report: {picture}"]


def expert_loads(steps: Steps) -> dict[str, np.ndarray]:
    """By layer, each expert's load over `steps`. An even load is 1."""
    layers = steps[0]["tokens_per_expert"] if steps else ()
    totals = {layer: np.sum([step["tokens_per_expert"][layer] for step in steps], axis=0) for layer in layers}
    return {layer: counts * len(counts) / max(counts.sum(), 1) for layer, counts in totals.items()}


def find_trouble(loads: dict[str, np.ndarray]) -> list[str]:
    experts = sorted((float(load), layer, expert) for layer, row in loads.items() for expert, load in enumerate(row))
    kinds = {
        f"Dead experts (under {DEAD:g}× an even load)": [each for each in experts if each[0] < DEAD],
        f"Overloaded experts ({OVERLOADED:g}× or more)": [each for each in reversed(experts) if each[0] >= OVERLOADED],
    }
    lines = []
    for kind, found in kinds.items():
        names = [f"layer {layer} expert {expert} ({load:.2f}×)" for load, layer, expert in found[:_MOST_NAMED]]
        more = f", and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
        lines += [f"{kind}: {', '.join(names)}{more}."] if found else []
    lowest = min(experts)[0]
    highest = max(experts)[0]
    return lines or [f"No dead or overloaded experts: loads are {lowest:.2f}× to {highest:.2f}× an even load."]


def _series(steps: Steps, name: str) -> tuple[list[float], list[float]]:
    known = [step for step in steps if step.get(name) is not None]
    return [step["step"] for step in known], [step[name] for step in known]


def _draw_loss(axes: Axes, steps: Steps) -> None:
    axes.plot(*_series(steps, "loss"), linewidth=1, marker="." if len(steps) < 30 else "", label="training")
    if (held_out := _series(steps, "held_out_loss"))[0]:
        axes.plot(*held_out, marker="o", label="held out")
    _label(axes, "Loss", "nats per token")


def _draw_balance(axes: Axes, steps: Steps) -> None:
    series = _series(steps, "aux_loss")
    label = "mean over layers" if series[0] else "not recorded"
    axes.plot(*series, linewidth=1, marker="." if len(steps) < 30 else "", color="C2", label=label)
    axes.axhline(1, color="gray", linestyle="--", linewidth=1, label="even load")
    _label(axes, "Balance loss", "without its coefficient")


def _label(axes: Axes, title: str, unit: str) -> None:
    axes.set(title=title, xlabel="step", ylabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")


def _draw_load(axes: Axes, loads: dict[str, np.ndarray], span: str) -> None:
    if not loads:
        axes.set_axis_off()
        return
    grid = np.full((len(loads), max(map(len, loads.values()))), np.nan)
    for row, values in zip(grid, loads.values(), strict=True):
        row[: len(values)] = values
    norm = TwoSlopeNorm(vcenter=1, vmin=0, vmax=max(OVERLOADED, float(np.nanmax(grid))))
    image = axes.imshow(grid, cmap="RdBu_r", norm=norm, aspect="auto", interpolation="nearest")
    axes.figure.colorbar(image, label="multiple of an even load", pad=0.01)
    axes.set(title=f"Expert load, {span}", xlabel="expert", ylabel="layer")
    rows = range(0, len(loads), math.ceil(len(loads) / 16))
    axes.set_yticks(rows, [drawable(list(loads)[row], 40) for row in rows], **LITERAL)
    axes.set_xticks(range(0, grid.shape[1], math.ceil(grid.shape[1] / 16)))
    if max(grid.shape) <= 16:
        for (row, expert), load in np.ndenumerate(grid):
            if not np.isnan(load):
                color = "white" if abs(float(norm(load)) - 0.5) > 0.3 else "black"
                axes.text(expert, row, f"{load:.2f}", ha="center", va="center", color=color, fontsize="small")
