"""Run the checks in another process, so that a crash or a hang in a kernel becomes a line of the report."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from moekit.cli.doctor.checks import NotRun, all_checks
from moekit.cli.launcher import RankFailed, Worker, launch
from moekit.io.messages import one_line

Checks = Callable[[torch.device], dict[str, Callable[[], None]]]


class Finding(NamedTuple):
    name: str
    status: str  # "ok", "FAILED" or "not run"
    reason: str = ""
    seconds: float | None = None


def examine(device: str, seconds: float) -> Iterator[Finding]:
    """A finding for every check, as each is ready. Those that are not done in time have failed."""
    deadline = time.monotonic() + seconds
    environment = {"TRITON_INTERPRET": str(int(device == "cpu"))}
    pending = list(all_checks(torch.device(device)))
    while pending:
        work = partial(_run_checks, all_checks, tuple(pending), torch.device(device))
        try:
            for finding in launch(work, 1, environment=environment, deadline=deadline):
                pending.remove(finding.name)
                yield finding
                if finding.status == "FAILED" or not pending:
                    break  # the process may now be broken, so do not wait for it to leave
        except RankFailed as crash:
            ending = "" if crash.exit_code is None else f"its process ended with status {crash.exit_code}"
            yield Finding(pending.pop(0), "FAILED", f"{ending} {crash.message}".strip())
        except TimeoutError as error:
            yield Finding(pending.pop(0), "FAILED", str(error))


def _run_checks(make_checks: Checks, names: tuple[str, ...], device: torch.device, _: Worker) -> Iterator[Finding]:
    """It stops after a failure, which may have broken its CUDA context."""
    checks = make_checks(device)
    for name in names:
        start = time.monotonic()
        status, reason = _outcome(checks[name], device)
        yield Finding(name, status, reason, time.monotonic() - start)
        if status == "FAILED":
            return


def _outcome(check: Callable[[], None], device: torch.device) -> tuple[str, str]:
    try:
        check()
        if device.type == "cuda":
            torch.cuda.synchronize()  # so that a fault is put down to this check
    except NotRun as error:
        return "not run", str(error)
    except Exception as error:  # a compiler's message ends with its cause
        return "FAILED", f"{type(error).__name__}: {one_line(error)[-600:]}"
    return "ok", ""
