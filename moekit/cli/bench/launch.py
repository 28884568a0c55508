"""Run benchmarks, in processes of their own.

A contender can take its process with it: killed for memory, stuck in a collective, or with a broken CUDA
context. So any crash ends the ranks, and new ones repeat the workload without that contender.
A crash in one of the extras costs only that figure: the new ranks go on with the next.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import takewhile

from moekit.cli.bench import extras
from moekit.cli.bench.contenders import choose_contenders
from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.extras import Extra
from moekit.cli.bench.problem import check_fits
from moekit.cli.bench.results import Result, Row
from moekit.cli.bench.worker import Job, Method, measure
from moekit.cli.bench.workloads import Workload, from_preset
from moekit.cli.launcher import RankFailed, launch
from moekit.cli.machine import choose_device
from moekit.io.messages import RunError


def run(
    workloads: Sequence[Workload],
    contenders: Sequence[Contender] | None = None,
    device: str = "auto",
    seconds: float = 10.0,
    deadline: float = math.inf,
    *,
    steady: bool | None = None,
    graphs: bool = False,
    kernels: bool = False,
) -> Iterator[Result]:
    """Yield each workload's result as it is ready. `seconds` is the time to spend on timing each.

    `steady` also times queued steps, and by default does so on a GPU. `graphs` times CUDA graph replays, and
    `kernels` profiles.

    Raises `RunError` at once if there are too few GPUs, or if a workload cannot fit in memory, and later
    if `time.monotonic()` passes `deadline`.
    """
    device = choose_device(device, max(workload.ep for workload in workloads))
    for workload in workloads:
        check_fits(workload, device)
    chosen = choose_contenders() if contenders is None else list(contenders)
    wanted: dict[Extra, bool] = {"replay": graphs, "profile": kernels}  # in this order: a profile spoils later timing
    method = Method(
        device,
        seconds,
        steady=device == "cuda" if steady is None else steady,
        extras=tuple(extra for extra in wanted if wanted[extra]),
    )
    return _run(list(workloads), chosen, method, deadline)


def quick_bench(device: str = "auto", seconds: float = 2.0, deadline: float = math.inf) -> Result:
    """moekit's back ends, transformers and the bound on one small workload. It does not import Megatron."""
    device = choose_device(device, 1)
    workload = from_preset("olmoe", device, tokens=256 if device == "cpu" else 4096)
    (result,) = run([workload], choose_contenders(["moekit", "transformers", "bmm"]), device, seconds, deadline)
    return result


def _run(pending: list[Workload], contenders: list[Contender], method: Method, deadline: float) -> Iterator[Result]:
    # These two are about the first pending workload.
    crashes: dict[str, str] = {}  # the reasons, by contender
    unfinished = None
    while pending:
        job = Job(next_batch(pending, method), contenders, method, frozenset(crashes), unfinished)
        try:
            with closing(_attempt(job, deadline)) as results:
                for result in results:
                    if extras.remaining(result, method.extras):
                        unfinished = result
                        continue
                    for place, each in enumerate(contenders):
                        if each.name in crashes:
                            result.rows.insert(place, Row(each.name, each.role, "failed", crashes.pop(each.name)))
                    unfinished = None
                    pending.pop(0)
                    yield result
        except RankFailed as crash:
            if not crash.activity:
                raise RunError(f"{pending[0].name} could not be measured: {crash}.") from None
            crashes[crash.activity] = str(crash)
        except TimeoutError as error:
            raise RunError(f"{pending[0].name} could not be measured: {error}.") from None


def next_batch(pending: list[Workload], method: Method) -> list[Workload]:
    """The workloads that one set of ranks can measure."""
    if "profile" in method.extras and method.device == "cuda":
        return pending[:1]  # the profiler would slow the launches of the next
    return list(takewhile(lambda workload: workload.ep == pending[0].ep, pending))


def _attempt(job: Job, deadline: float) -> Generator[Result, None, None]:
    """The results of one set of ranks, as they grow. A crash in an extra is noted in the last of them."""
    ranks = job.workloads[0].ep
    results = launch(partial(measure, job), ranks, environment=_environment(job.method.device), deadline=deadline)
    latest = job.unfinished
    finished = 0
    try:
        with closing(results):
            for latest in results:
                finished += not extras.remaining(latest, job.method.extras)
                yield latest
                if finished == len(job.workloads):
                    return  # how the ranks leave does not matter
    except RankFailed as crash:
        if latest is None or not (tasks := extras.remaining(latest, job.method.extras)):
            raise
        extras.give_up(tasks, str(crash))
        yield latest


def _environment(device: str) -> dict[str, str]:
    return {
        "TRITON_INTERPRET": "0",
        "TRITON_F32_DEFAULT": "ieee",  # fp32 means fp32 for everyone, and not TF32
        "NVIDIA_TF32_OVERRIDE": "0",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }
