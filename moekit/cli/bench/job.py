"""What the launcher and its ranks tell each other, through files in a private folder."""

import pickle
from dataclasses import dataclass
from pathlib import Path

from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.results import Result
from moekit.cli.bench.workloads import Workload


@dataclass(frozen=True)
class Job:
    workloads: list[Workload]  # all with the same number of ranks
    contenders: list[Contender]
    crashed: frozenset[str]  # the contenders to leave out of the first workload
    device: str
    threads: int
    seconds: float

    @property
    def ep(self) -> int:
        return self.workloads[0].ep


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder, self.job, self.store = folder, folder / "job", folder / "store"

    def running(self, rank: int) -> Path:
        """The name of the contender whose code the rank is in, if any."""
        return self.folder / f"running-{rank}"

    def failure(self, rank: int) -> Path:
        """One line on the exception that ended the rank."""
        return self.folder / f"failure-{rank}"

    def log(self, rank: int) -> Path:
        return self.folder / f"log-{rank}"

    def post_result(self, number: int, result: Result) -> None:
        draft = self.folder / "draft"
        draft.write_bytes(pickle.dumps(result))
        draft.rename(self.folder / f"result-{number}")

    def result(self, number: int) -> Result | None:
        path = self.folder / f"result-{number}"
        return pickle.loads(path.read_bytes()) if path.exists() else None
