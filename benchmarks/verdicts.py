"""Whether a figure meets its target, and the table that says so. This module does not import torch."""

from typing import NamedTuple

from moekit.cli.bench.results import Result, Row
from moekit.cli.bench.workloads import Workload

DEFAULT = {"cpu": "moekit-cpu", "cuda": "moekit-triton"}
TABLE_HEAD = "| Target | T, H, F, E, k | Quantity | Measured | Wanted | Verdict |\n|---|---|---|---|---|---|"


class Verdict(NamedTuple):
    quantity: str
    measured: str  # or why it was not
    wanted: str
    met: bool | None  # None if it was not measured

    @property
    def outcome(self) -> str:
        return {True: "met", False: "missed", None: "not measured"}[self.met]


class NotMeasured(Exception):
    """A figure that the verdict needs is lacking."""


def at_least(quantity: str, value: float, least: float) -> Verdict:
    return Verdict(quantity, f"{value:.3f}", f"≥ {least:.2f}", value >= least)


def at_most(quantity: str, value: float, most: float) -> Verdict:
    return Verdict(quantity, f"{value:.3f}", f"≤ {most:.2f}", value <= most)


def measured(result: Result, name: str | None = None) -> Row:
    """A contender's row, and by default moekit's."""
    row = result.row(name or DEFAULT[result.device])
    if row.status != "ok":
        raise NotMeasured(f"{row.name} {row.status}: {row.reason}")
    return row


def table_line(name: str, shape: Workload | None, verdict: Verdict) -> str:
    sizes = f"{shape.tokens}, {shape.hidden_size}, {shape.expert_size}, {shape.experts}, {shape.top_k}" if shape else ""
    cells = (name, sizes, *verdict[:3], "**missed**" if verdict.met is False else verdict.outcome)
    return "| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |"
