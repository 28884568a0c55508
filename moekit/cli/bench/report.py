"""Results on a terminal, as plain text and as JSON."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table

from moekit.cli.bench.results import CHUNKED, Figures, Kernel, Result, Row
from moekit.cli.machine import Machine
from moekit.io.messages import printable

FORMAT_VERSION = 1
_MOST_KERNELS = 20  # that get a line of their own
_LONGEST_KERNEL_NAME = 72
_BOILERPLATE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")  # in the names of torch's kernels
_LEGEND = (
    "Speed-up is against the fastest of Megatron and transformers. Of bound is the time of bmm over the row's.\n"
    "Held is what forward keeps for backward. Peak and sent are for forward with backward."
)
_STEADY_LEGEND = (
    "The first table times single steps from an idle device. Queued steps follow each other without a wait.\n"
    "Host is how long a queued step's call takes. Graph is a CUDA graph's replay, which leaves the host out."
)
_STYLES = {"missing": "dim", "failed": "yellow", "wrong": "bold red"}


def show(result: Result, out: Console) -> None:
    out.width = 1000  # a table keeps its full width in a narrow terminal, since a cropped figure would mislead
    name_width = max((len(row.name) for row in result.rows), default=0)
    out.print(heading(result), style="bold")
    if (table := single_steps(result)).row_count:
        out.print(table)
    for row in result.rows:
        if row.status != "ok":
            out.print(printable(f"{row.name:{name_width}}  {row.status}: {row.reason}"), style=_STYLES[row.status])
    if advice := best_chunks(result):
        out.print(advice)
    for table in (steady_state(result), *map(kernels, result.rows)):
        if table.row_count:
            out.print("", table)
    if gaps := [f"{row.name:{name_width}}  {gap}" for row in result.rows for gap in _gaps(row)]:
        out.print("", *map(printable, gaps), sep="\n", style="dim")


def best_chunks(result: Result) -> str | None:
    """By the training step: the queued one where that was timed. None unless chunks were measured beside none."""
    seconds: dict[int, float] = {}
    for row in result.rows:
        if row.role == "moekit" and row.with_backward and not row.name.endswith("-invariant"):
            named = re.fullmatch(CHUNKED.format(r"(\d+)"), row.name)
            chunks = int(named[1]) if named else 1
            own = (row.with_backward.steady or row.with_backward).seconds
            seconds[chunks] = min(own, seconds.get(chunks, own))
    if 1 not in seconds or len(seconds) == 1:
        return None
    best = min(seconds, key=seconds.__getitem__)
    gain = f", at {seconds[1] / seconds[best]:.2f}× the speed of one chunk" if best > 1 else ""
    return f"Fastest with backward: overlap_chunks={best}{gain}."


def legend(results: Sequence[Result]) -> str:
    has_steady_state = any(steady_state(result).row_count for result in results)
    return f"{_LEGEND}\n{_STEADY_LEGEND}" if has_steady_state else _LEGEND


def as_text(result: Result) -> str:
    """What `show` prints, without colours."""
    text = io.StringIO()
    show(result, Console(file=text, color_system=None, force_jupyter=False, markup=False, emoji=False, soft_wrap=True))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def as_json(machine: Machine, results: Sequence[Result]) -> str:
    document = {"format": FORMAT_VERSION, "machine": asdict(machine), "results": [asdict(each) for each in results]}
    return json.dumps(document, indent=2) + "\n"


def heading(result: Result) -> str:
    where = "GPU" if result.device == "cuda" else f"{result.threads} thread{'s' * (result.threads > 1)}"
    each = " a rank" if result.workload.ep > 1 else ""
    return f"{result.workload.describe()} (busiest expert {result.busiest_expert:.1f}× the mean), {where}{each}"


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


def number(value: float | None, scale: float = 1) -> str:
    """About three significant digits, and no exponent."""
    if value is None:
        return "-"
    value *= scale
    return f"{value:,.{sum(0 < value < limit for limit in (100, 10, 1, 0.1))}f}"


def single_steps(result: Result) -> Table:
    headers = ["forward\nms", "TFLOP/s", "speed-\nup", "with\nbackward\nms", "TFLOP/s", "speed-\nup", "of\nbound"]
    headers += ["held\nMiB", "peak\nMiB", "sent\nMiB"]
    columns = len(headers) - (result.workload.ep == 1)
    table = _table("contender", headers[:columns])
    for row in result.rows:
        if row.forward and row.with_backward:
            both = row.with_backward
            sizes = (number(size, 2**-20) for size in (row.held_bytes, both.peak_bytes, both.sent_bytes))
            cells = [*_speed(row.forward), *_speed(both), _ratio(both.share_of_bound), *sizes]
            _add_contender(table, row, cells[:columns])
    return table


def steady_state(result: Result) -> Table:
    """It has no lines if neither queued steps nor replays were timed."""
    times = ["queued\nms", "host\nms", "graph\nms"]
    headers = [f"forward\n{times[0]}", *times[1:], f"with\nbackward\n{times[0]}", *times[1:]]
    table = _table("steady state", [*headers, "TFLOP/s", "speed-\nup", "of\nbound"])
    for row in result.rows:
        if row.forward and row.with_backward and (row.forward.steady or row.forward.replay):
            rates = ["-"] * 3
            if steady := row.with_backward.steady:
                rates = [number(steady.tflops), _ratio(steady.speedup, "×"), _ratio(steady.share_of_bound)]
            _add_contender(table, row, [*_steady_times(row.forward), *_steady_times(row.with_backward), *rates])
    return table


def kernels(row: Row) -> Table:
    """It has no lines if the contender has no profile."""
    forward = _kernels_by_name(row.forward)
    both = _kernels_by_name(row.with_backward)
    names = list(both | forward)  # by their time with backward
    lines = [(_short_name(name), [name]) for name in names[:_MOST_KERNELS]]
    if rest := names[_MOST_KERNELS:]:
        lines.append((f"{len(rest)} more", rest))
    if names:
        lines.append(("all", names))

    table = _table(row.name, ["forward\ncalls", "ms", "share", "with\nbackward\ncalls", "ms", "share"])
    for label, members in lines:
        table.add_row(label, *_kernel_cells(forward, members), *_kernel_cells(both, members))
    return table


def _table(title: str, headers: Sequence[str]) -> Table:
    table = Table(title, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right")
    return table


def _add_contender(table: Table, row: Row, cells: Sequence[str]) -> None:
    table.add_row(row.name, *cells, style="cyan" if row.role == "moekit" else None)


def _speed(figures: Figures) -> list[str]:
    return [number(figures.seconds, 1000), number(figures.tflops), _ratio(figures.speedup, "×")]


def _ratio(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:.2f}{sign}"


def _steady_times(figures: Figures) -> list[str]:
    steady = figures.steady
    queued = [steady.seconds, steady.host_seconds] if steady else [None, None]
    replayed = figures.replay.seconds if figures.replay else None
    return [number(seconds, 1000) for seconds in (*queued, replayed)]


def _kernels_by_name(figures: Figures | None) -> dict[str, Kernel]:
    return {kernel.name: kernel for kernel in figures.profile.kernels} if figures and figures.profile else {}


def _kernel_cells(by_name: dict[str, Kernel], names: Sequence[str]) -> list[str]:
    """The calls, time and share of the named kernels together."""
    found = [by_name[name] for name in names if name in by_name]
    if not found:
        return ["-"] * 3
    calls = sum(kernel.calls for kernel in found)
    seconds = sum(kernel.seconds for kernel in found)
    share = seconds / sum(kernel.seconds for kernel in by_name.values())
    return [f"{round(calls, 1):g}", number(seconds, 1000), f"{share:.0%}"]


def _short_name(name: str) -> str:
    name = printable(_BOILERPLATE.sub("", name))
    return name if len(name) <= _LONGEST_KERNEL_NAME else f"{name[: _LONGEST_KERNEL_NAME - 3]}..."
