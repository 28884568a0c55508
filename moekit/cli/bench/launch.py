"""Run benchmarks, in processes of their own.

A contender can take its process with it: killed for memory, stuck in a collective, or with a broken CUDA
context. So any crash ends the ranks, and new ones repeat the workload without that contender.
"""

import math
import signal
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice, takewhile

from moekit.cli.bench.contenders import choose_contenders
from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.machine import check_fits, choose_device
from moekit.cli.bench.results import Result, Row
from moekit.cli.bench.worker import Job, measure
from moekit.cli.bench.workloads import Workload, from_preset
from moekit.cli.launcher import RankFailed, launch
from moekit.io.messages import RunError


def run(
    workloads: Sequence[Workload],
    contenders: Sequence[Contender] | None = None,
    device: str = "auto",
    seconds: float = 10.0,
    deadline: float = math.inf,
) -> Iterator[Result]:
    """Yield each workload's result as it is ready. `seconds` is the time to spend on timing each.

    Raises `RunError` at once if there are too few GPUs, or if a workload cannot fit in memory, and later
    if `time.monotonic()` passes `deadline`.
    """
    device = choose_device(device, max(workload.ep for workload in workloads))
    for workload in workloads:
        check_fits(workload, device)
    chosen = choose_contenders() if contenders is None else list(contenders)
    return _run(list(workloads), chosen, device, seconds, deadline)


def quick_bench(device: str = "auto", seconds: float = 2.0, deadline: float = math.inf) -> Result:
    """moekit's back ends, transformers and the bound on one small workload. It does not import Megatron."""
    device = choose_device(device, 1)
    workload = from_preset("olmoe", device, tokens=256 if device == "cpu" else 4096)
    (result,) = run([workload], choose_contenders(["moekit", "transformers", "bmm"]), device, seconds, deadline)
    return result


def _run(
    pending: list[Workload], contenders: list[Contender], device: str, seconds: float, deadline: float
) -> Iterator[Result]:
    crashes: dict[str, str] = {}  # the reasons by contender, in the first pending workload
    while pending:
        ep = pending[0].ep
        batch = list(takewhile(lambda workload: workload.ep == pending[0].ep, pending))
        job = Job(batch, contenders, frozenset(crashes), device, seconds)
        results = launch(partial(measure, job), ep, environment=_environment(device), deadline=deadline)
        try:
            with closing(results):  # once the last result is in, how the ranks leave does not matter
                for result in islice(results, len(batch)):
                    for place, each in enumerate(contenders):
                        if each.name in crashes:
                            result.rows.insert(place, Row(each.name, each.role, "failed", crashes.pop(each.name)))
                    pending.pop(0)
                    yield result
        except RankFailed as crash:
            if not crash.activity:
                raise RunError(f"{pending[0].name} could not be measured: {_reason(crash)}.") from None
            crashes[crash.activity] = _reason(crash)
        except TimeoutError as error:
            raise RunError(f"{pending[0].name} could not be measured: {error}.") from None


def _environment(device: str) -> dict[str, str]:
    return {
        "TRITON_INTERPRET": "0",
        "TRITON_F32_DEFAULT": "ieee",  # fp32 means fp32 for everyone, and not TF32
        "NVIDIA_TF32_OVERRIDE": "0",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }


def _reason(crash: RankFailed) -> str:
    if crash.exit_code is None:
        return crash.message
    if crash.killed_by:
        hint = ", probably for want of memory" if crash.killed_by == signal.SIGKILL else ""
        return f"killed by {crash.killed_by.name}{hint}"
    return f"exited with status {crash.exit_code} {crash.message}".strip()
