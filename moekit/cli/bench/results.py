"""What a benchmark finds. The fields are those of the JSON file. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from moekit.cli.bench.workloads import Workload

Role = Literal["moekit", "baseline", "peer", "bound"]  # speed-ups are against the fastest baseline
Status = Literal["ok", "missing", "failed", "wrong"]
CHUNKED = "moekit-{}-chunks"  # the name of a row with `overlap_chunks`


@dataclass
class Steady:
    """Of steps that are queued one behind another, as in training."""

    seconds: float  # from the end of one step to the end of the next
    host_seconds: float  # until a step's call returns, which includes any wait for the device
    steps: int
    tflops: float
    speedup: float | None = None
    share_of_bound: float | None = None


@dataclass
class Replay:
    """Of the step as a CUDA graph: its time, or the reason that it has none."""

    seconds: float | None = None
    reason: str | None = None


@dataclass
class Kernel:
    """A kernel on a GPU, or an op on a CPU. The figures are for one step, on the first rank."""

    name: str
    calls: float
    seconds: float


@dataclass
class Profile:
    """The kernels with the most time first, or the reason that there are none."""

    kernels: list[Kernel] = field(default_factory=list)
    reason: str | None = None


@dataclass
class Figures:
    """Of one kind of step: forward alone, or forward with backward."""

    seconds: float  # the median single step, from an idle device until the slowest rank is done
    fastest_seconds: float
    steps: int
    tflops: float  # of the experts' GEMMs, per rank
    peak_bytes: int | None = None  # on the fullest rank
    sent_bytes: int | None = None  # by all ranks together
    speedup: float | None = None
    share_of_bound: float | None = None
    # Each of these is None unless it was asked for.
    steady: Steady | None = None
    replay: Replay | None = None
    profile: Profile | None = None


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

    def by_training(self) -> dict[bool, Figures]:
        """Its figures, if it has any, by whether their steps run backward."""
        return {False: self.forward, True: self.with_backward} if self.forward and self.with_backward else {}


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
    for training in (False, True):
        timed = [(row.role, row.by_training()[training]) for row in rows if row.status == "ok"]
        _compare(timed)
        _compare([(role, figures.steady) for role, figures in timed if figures.steady])


def _compare(timed: Sequence[tuple[Role, Figures | Steady]]) -> None:
    baseline = min((figures.seconds for role, figures in timed if role == "baseline"), default=None)
    bound = min((figures.seconds for role, figures in timed if role == "bound"), default=None)
    for _, figures in timed:
        figures.speedup = baseline and baseline / figures.seconds
        figures.share_of_bound = bound and bound / figures.seconds
