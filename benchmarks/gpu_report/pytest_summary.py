"""A plugin of pytest that keeps a summary in a file. pytest's own comes at the end, which a hang never reaches."""

import os
import sys
from collections import Counter
from pathlib import Path

import pytest

_MOST_FAILURES = 6  # that are shown with their errors
_ERROR_LINES = 3


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--summary", type=Path, help="the file that always says how far the tests have come")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers pass their results on
        config.pluginmanager.register(Summary(config.getoption("--summary")))
    config.pluginmanager.register(ContextWatch())


class Summary:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._outcomes: dict[str, str] = {}
        self._failures: list[str] = []
        self._running: set[str] = set()

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._note(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._running.add(nodeid)
        self._write()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when not in ("setup", "call"):  # its teardown, or the crash of its worker
            self._running.discard(report.nodeid)
        if not report.passed or report.when == "call":
            self._note(report)
        self._write()

    def _note(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if self._outcomes.get(report.nodeid) == "failed":
            return
        self._outcomes[report.nodeid] = report.outcome
        if report.failed:
            lines = report.longreprtext.splitlines()
            errors = [line[1:].strip() for line in lines if line.startswith("E ")] or lines
            self._failures.append("\n    ".join([f"FAILED {report.nodeid}", *filter(None, errors[-_ERROR_LINES:])]))

    def _write(self) -> None:
        """The counts come last, since the page keeps the end of a long text."""
        lines = self._failures[:_MOST_FAILURES]
        files = Counter(failure.split()[1].partition("::")[0] for failure in self._failures[_MOST_FAILURES:])
        lines += [f"{count} more failed in {file}" for file, count in files.items()]
        lines += [f"Still running: {nodeid}" for nodeid in sorted(self._running)]
        counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(Counter(self._outcomes.values()).items()))
        lines.append(f"Of {self._session.testscollected} tests: {counts or 'none has ended'}.")
        draft = self._file.with_suffix(".new")
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")
        draft.replace(self._file)


class ContextWatch:
    """After a fault in a kernel, all later tests of the process would fail. So it ends, and xdist starts another."""

    _has_failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_failed |= report.failed

    def pytest_runtest_logfinish(self) -> None:
        torch = sys.modules["torch"]
        if self._has_failed and torch.cuda.is_initialized():
            self._has_failed = False
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                os._exit(pytest.ExitCode.TESTS_FAILED)
