"""The report's page, in Markdown. It is made anew from the parts' files whenever there is news."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import gpu_targets
from benchmarks.gpu_report.privacy import Censor
from benchmarks.gpu_report.processes import Part
from benchmarks.verdicts import TABLE_HEAD, Verdict, table_line
from moekit.cli.bench.workloads import Workload
from moekit.io.messages import printable

VERDICTS = "verdicts.json"  # race.py writes it: by the target's name, the fields of each `Verdict`
_MOST_BYTES = 2**20  # that are read from the end of a log
_LONGEST_REASON = 100
_TUNERS_PROGRESS = re.compile(r"\d+/\d+ .*: [\d.]+ ms")  # which would crowd out the candidates that it rejects
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def render(
    remarks: Sequence[str], parts: Sequence[Part], workloads: Sequence[Workload], folder: Path, censor: Censor
) -> str:
    """All that a part has printed goes through `censor`, before it is cut to length."""
    table = ["| Part | Result | Seconds | |", "|---|---|---|---|"]
    for part in parts:
        seconds = "" if part.seconds is None else f"{part.seconds:.0f}"
        table.append(f"| {part.name} | {part.status} | {seconds} | {part.note} |")
    sections = ["# moekit's GPU report", *remarks, "\n".join(table), *_targets(workloads, folder, censor)]
    for part in parts:
        if text := _output(part, folder, censor):
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
            sections.append(f"## {part.name}: {part.status}\n\n{fence}text\n{text}\n{fence}")
    return "\n\n".join(sections) + "\n"


def _targets(workloads: Sequence[Workload], folder: Path, censor: Censor) -> Iterator[str]:
    file = folder / VERDICTS
    found = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    lines = [TABLE_HEAD]
    outcomes = Counter(dict.fromkeys(("met", "missed", "not measured"), 0))
    for workload in workloads:
        name = gpu_targets.name_of(workload)
        unreached = [gpu_targets.not_measured(goal, "not reached") for goal in gpu_targets.goals(workload)]
        for verdict in map(Verdict._make, found.get(name, unreached)):
            if verdict.met is None:  # then it holds a contender's own words
                reason = " ".join(printable(censor(verdict.measured)).replace("`", "'").split())
                verdict = verdict._replace(measured=f"`{reason[:_LONGEST_REASON]}`")
            lines.append(table_line(name, workload, verdict))
            outcomes[verdict.outcome] += 1
    yield "## Targets for an H100 or H200"
    yield ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) + "."
    yield "\n".join(lines)


def _output(part: Part, folder: Path, censor: Censor) -> str:
    file = part.summary(folder) if part.summary(folder).exists() else part.log(folder)
    if not file.exists():
        return ""
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - _MOST_BYTES, 0))
        text = _COLOUR.sub("", stream.read().decode(errors="replace"))
    lines = [line.rstrip() for line in text.splitlines() if not _TUNERS_PROGRESS.fullmatch(line)]
    text = printable(censor("\n".join(lines))).strip("\n")
    if len(text) <= part.shown:
        return text
    return f"[The start is in {file.name}.]\n{text[-part.shown :]}"
