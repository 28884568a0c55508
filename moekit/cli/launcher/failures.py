"""The two ways in which a rank fails. Each command words them for its own user."""

import signal
from dataclasses import dataclass


@dataclass
class RankRaised(Exception):
    """The work raised an error."""

    rank: int
    activity: str  # what the rank last announced
    message: str  # one line: a `RunError`'s own, or any other error's after the name of its type
    traceback: str  # empty for a `RunError`


@dataclass
class RankDied(Exception):
    """The process ended before its work did."""

    rank: int
    activity: str
    exit_code: int  # or minus the number of the signal that killed it
    last_words: str  # the last line of its output, unless that was shown

    @property
    def killed_by(self) -> signal.Signals | None:
        return signal.Signals(-self.exit_code) if self.exit_code < 0 else None
