"""One run of the report: its folder, its clock and its parts so far."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.gpu_report import page
from benchmarks.gpu_report.privacy import Censor, without_secrets
from benchmarks.gpu_report.processes import NOT_RUN, ROOT, RUNNING, Part, adopt_orphans, run_together
from moekit.cli.bench.workloads import Workload
from moekit.io.messages import RunError
from moekit.io.text_files import write_whole

_SECONDS_TO_FINISH = 10  # to end the last part, and write the page


class Report:
    """`variables` are for every part, beside this process's own. `workloads` are those of the table of targets."""

    def __init__(
        self, folder: Path, seconds: float, variables: Mapping[str, str], workloads: Sequence[Workload]
    ) -> None:
        self._deadline = time.monotonic() + seconds - _SECONDS_TO_FINISH
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise RunError(f"{folder} is not empty. Give --out a new folder.")
        adopt_orphans()
        self.folder = folder
        self.page = folder / "report.md"
        self.parts: list[Part] = []
        self.remarks: list[str] = []  # paragraphs for the top of the page
        self._workloads = workloads
        self._variables = without_secrets(os.environ) | dict(variables)
        self._censor = Censor(os.environ, {ROOT: ".", folder: "<report>"})
        self._announced: set[str] = set()

    def run(self, parts: Sequence[Part], seconds: float = float("inf")) -> None:
        """Run `parts` at once, with nothing else of the report's running. One that has a note is only listed."""
        seconds = min(seconds, self._deadline - time.monotonic())
        if seconds <= 0:
            for part in parts:
                part.note = part.note or "no time was left"
        self.parts += parts
        wanted = [part for part in parts if not part.note]
        if survivors := run_together(wanted, seconds, self.folder, self._variables, self.write):
            self.remarks.append(
                f"{survivors} processes would not end after {parts[-1].name}, and may spoil later times."
            )

    def write(self) -> None:
        """The page as it stands, and a line on the terminal for each part that has ended."""
        write_whole(self.page, page.render(self.remarks, self.parts, self._workloads, self.folder, self._censor))
        for part in self.parts:
            has_ended = part.status != RUNNING and (part.status != NOT_RUN or part.note)
            if has_ended and part.name not in self._announced:
                self._announced.add(part.name)
                seconds = "" if part.seconds is None else f"{part.seconds:.0f} s"
                print(f"{part.status:17}{part.name:30}{seconds:>6}  {part.note}".rstrip(), flush=True)
