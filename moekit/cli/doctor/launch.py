"""Run the checks in another process, so that a crash or a hang in a kernel becomes a line of the report."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import takewhile
from typing import NamedTuple

import torch

from moekit.cli.doctor.checks import Check, all_checks
from moekit.cli.doctor.layer import NotRun
from moekit.cli.launcher import RankFailed, Worker, launch
from moekit.cli.launcher.worker import Rank, join_group
from moekit.io.messages import RunError, one_line

Checks = Callable[[torch.device], dict[str, Check]]


class Finding(NamedTuple):
    name: str
    status: str  # "ok", "FAILED" or "not run"
    reason: str = ""
    seconds: float | None = None


def examine(device: str, seconds: float, only: str = "") -> Iterator[Finding]:
    """A finding for each check that has `only` in its name, as it is ready. Those not done in time have failed."""
    deadline = time.monotonic() + seconds
    environment = {"TRITON_INTERPRET": str(int(device == "cpu"))}
    checks = all_checks(torch.device(device))
    ranks = {name: check.group_size or 1 for name, check in checks.items()}
    pending = [name for name in checks if only in name]
    if not pending:
        raise RunError(f"--only is {only!r}, which is in no check's name. They are: {'; '.join(checks)}.")
    while pending:
        batch = tuple(takewhile(lambda name: ranks[name] == ranks[pending[0]], pending))
        work = partial(_run_checks, all_checks, batch, torch.device(device))
        try:
            for finding in launch(work, ranks[batch[0]], environment=environment, deadline=deadline):
                pending.remove(finding.name)
                yield finding
                if finding.status == "FAILED" or finding.name == batch[-1]:
                    break  # the process may now be broken, so do not wait for it to leave
        except (RankFailed, TimeoutError) as error:
            yield Finding(pending.pop(0), "FAILED", str(error))


def _run_checks(make_checks: Checks, names: tuple[str, ...], device: torch.device, worker: Worker) -> Iterator[Finding]:
    """It stops after a failure, which may have broken its CUDA context."""
    checks = make_checks(device)
    join = cache(partial(join_group, worker.rank, worker.world_size, device.type, worker.folder / "store"))
    for name in names:
        start = time.monotonic()
        rank = join() if checks[name].group_size else Rank(device)
        status, reason = _outcome(checks[name], rank)
        if status == "FAILED" and worker.rank > 0:  # only the first rank's findings are passed on
            raise RunError(f"on rank {worker.rank}: {reason}")
        yield Finding(name, status, reason, time.monotonic() - start)
        if status == "FAILED":
            return


def _outcome(check: Check, rank: Rank) -> tuple[str, str]:
    try:
        remark = check.run()
        rank.finish_work()  # so that a fault is put down to this check
        rank.gather(None)  # it has passed only if it has on every rank
    except NotRun as error:
        return "not run", str(error)
    except Exception as error:  # a compiler's message ends with its cause
        return "FAILED", f"{type(error).__name__}: {one_line(error)[-600:]}"
    return "ok", remark or ""
