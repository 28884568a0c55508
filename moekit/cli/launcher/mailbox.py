"""What the launcher and its ranks tell each other, through files in a private folder. A file outlasts a crash."""

import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from moekit.cli.launcher.failures import RankRaised


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._results_posted = 0
        self._results_taken = 0

    def post_work(self, work: Callable) -> None:
        self._post("work", work)

    def work(self) -> Callable:
        return self._read("work")

    def post_result(self, result: object) -> None:
        self._post(f"result-{self._results_posted}", result)
        self._results_posted += 1

    def take_results(self) -> Iterator[Any]:
        """Those that have come since the last call."""
        while self._has(name := f"result-{self._results_taken}"):
            self._results_taken += 1
            yield self._read(name)

    def post_activity(self, rank: int, activity: str) -> None:
        self._post(f"activity-{rank}", activity)

    def activity(self, rank: int) -> str:
        return self._read(f"activity-{rank}") if self._has(f"activity-{rank}") else ""

    def post_error(self, rank: int, message: str, traceback: str) -> None:
        self._post(f"error-{rank}", (rank, self.activity(rank), message, traceback))

    def first_error(self) -> RankRaised | None:
        first = min(self.folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns, default=None)
        return RankRaised(*self._read(first.name)) if first else None

    def post_finished(self, rank: int) -> None:
        self._post(f"finished-{rank}", True)

    def has_finished(self, rank: int) -> bool:
        return self._has(f"finished-{rank}")

    def _post(self, name: str, value: object) -> None:
        draft = self.folder / f"draft-{name}"
        draft.write_bytes(pickle.dumps(value))
        draft.replace(self.folder / name)

    def _has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def _read(self, name: str) -> Any:
        return pickle.loads((self.folder / name).read_bytes())
