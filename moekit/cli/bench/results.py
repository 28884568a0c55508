"""What a benchmark finds. The fields are those of the JSON file. This module does not import torch."""

from dataclasses import dataclass
from typing import Literal

from moekit.cli.bench.workloads import Workload

Role = Literal["moekit", "baseline", "peer", "bound"]  # speed-ups are against the fastest baseline
Status = Literal["ok", "missing", "failed", "wrong"]


@dataclass
class Figures:
    """Of one kind of step: forward alone, or forward with backward."""

    seconds: float  # the median step, which lasts until the slowest rank is done
    fastest_seconds: float
    steps: int
    tflops: float  # of the experts' GEMMs, per rank
    peak_bytes: int | None = None  # on the fullest rank
    sent_bytes: int | None = None  # by all ranks together
    speedup: float | None = None
    share_of_bound: float | None = None


@dataclass
class Row:
    """One contender. It has figures if its status is "ok", and otherwise a reason."""

    name: str
    role: Role
    status: Status = "ok"
    reason: str | None = None
    forward: Figures | None = None
    with_backward: Figures | None = None
    held_bytes: int | None = None


@dataclass
class Result:
    workload: Workload
    device: str
    threads: int  # per rank
    busiest_expert: float  # its tokens, over the mean of all experts
    rows: list[Row]

    def row(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]


def add_ratios(rows: list[Row]) -> None:
    """Compare each row with the fastest baseline and with the bound, where those were measured."""
    for kind in ("forward", "with_backward"):
        timed = [(row.role, getattr(row, kind)) for row in rows if row.status == "ok"]
        baseline = min((figures.seconds for role, figures in timed if role == "baseline"), default=None)
        bound = min((figures.seconds for role, figures in timed if role == "bound"), default=None)
        for _, figures in timed:
            figures.speedup = baseline and baseline / figures.seconds
            figures.share_of_bound = bound and bound / figures.seconds
