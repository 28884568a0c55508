"""What `moekit doctor` asks of a machine, and how it finds out."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import takewhile
from typing import NamedTuple

import torch
import torch.distributed as dist

from moekit.cli.doctor import layer
from moekit.cli.doctor.layer import BF16, FP16, FP32, NotRun, require
from moekit.cli.launcher import Rank, RankFailed, Worker, join_group, launch
from moekit.distributed.placement import ExpertPlacement
from moekit.io.messages import RunError, one_line
from moekit.kernels.backends import Case
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.triton.choice import ExpertsCase
from moekit.kernels.experts.triton.tiles import architecture, default_tiling, hopper_tiling
from moekit.kernels.invariant import DenseCase
from moekit.kernels.permute.fp8 import Fp8Case
from moekit.kernels.permute.owners import OwnersCase
from moekit.kernels.permute.permutation import RowsCase, SortingCase
from moekit.kernels.route.routing import RoutingCase, TopKRule, TotalsCase


class Check(NamedTuple):
    run: Callable[[], str | None]  # passes by returning, perhaps with a remark for the report
    group_size: int | None = None  # if given, it runs on that many ranks, which are torch's default process group


class Finding(NamedTuple):
    name: str
    status: str  # "ok", "FAILED" or "not run"
    reason: str = ""
    seconds: float | None = None


def all_checks(device: torch.device) -> dict[str, Check]:
    """On a CPU the kernels are interpreted, which is slow, so the sizes are small."""
    hidden, width = (512, 384) if device.type == "cuda" else (48, 32)
    as_megatron = ExpertsCase(FP16, hidden, width + 16, 3, Activation("gelu", True), (True, True), True, main_grad=FP32)
    kernels: dict[str, list[Case]] = {
        "routing": [
            RoutingCase(BF16, 64, TopKRule(8)),
            RoutingCase(FP32, 160, TopKRule(6, True, 2.5, True, 8, 3, 2), True),
            DenseCase(BF16, FP32, hidden, 64),
        ],
        "sort, pack and combine": [SortingCase(torch.int64), RowsCase(BF16, hidden, 4), Fp8Case(BF16, hidden + 130)],
        "bf16 experts": _both_ways(ExpertsCase(BF16, hidden, width, k=4)),
        "fp16 per expert, biases, main_grad": _both_ways(as_megatron),
        "fp32 experts": _both_ways(ExpertsCase(FP32, hidden, width, activation=Activation("squared_relu", False))),
        "decoding": [
            ExpertsCase(BF16, hidden, width, keep_z=False, tiling=default_tiling(90, BF16, rows_per_expert=1))
        ],
        "dispatch and statistics": [OwnersCase(ExpertPlacement(64, 3, 8), 6), TotalsCase(64, 6, 2, has_load=True)],
        "odd sizes": _both_ways(ExpertsCase(BF16, 35, 17)),
    }
    checks = {
        f"portable kernels: {name}": Check(partial(_kernels_match_twins, cases, device))
        for name, cases in kernels.items()
    }
    checks["router: fp32 logits from bf16 against float64"] = Check(partial(layer.routes_in_fp32, device))
    for backend in ("triton", "grouped_mm", "cpu"):
        checks[f"{backend}: layer against float64"] = Check(partial(layer.matches_float64, backend, device))
        checks[f"{backend}: same bits each time"] = Check(partial(layer.repeats, backend, device))
        checks[f"{backend}: bf16 main_grad against float64"] = Check(partial(layer.adds_to_main_grad, backend, device))
    for backend in ("triton", "cpu"):
        checks[f"{backend}: same bits in any batch"] = Check(partial(layer.is_batch_invariant, backend, device))
        checks[f"{backend}: same bits at any EP"] = Check(partial(layer.is_ep_invariant, backend, device))
    checks["auto: passes its check on first use"] = Check(partial(layer.chooses_quietly, device))
    checks["triton: no host sync"] = Check(partial(layer.never_waits, device))
    checks["triton: CUDA graph replay"] = Check(partial(layer.replays, device))
    # These come last, since a collective or a barrier that hangs takes all the time that is left.
    library = "NCCL" if device.type == "cuda" else "gloo"
    checks[f"all-to-all: one rank over {library}"] = _exchange(1, device)
    checks[f"all-to-all: two ranks over {library}"] = _exchange(2, device)
    for schedule, case in (("ping-pong", ExpertsCase(BF16, hidden, width, k=4)), ("cooperative", as_megatron)):
        cases = _both_ways(case._replace(tiling=hopper_tiling(schedule == "ping-pong")))
        checks[f"Hopper kernels: {schedule}"] = Check(partial(_hopper_matches_twins, cases, device))
    checks["triton: tuned shapes against float64"] = Check(partial(_tuned_shapes_match_float64, device))
    return checks


def _both_ways(case: ExpertsCase) -> list[Case]:
    return [case, case._replace(backward=True)]


def _kernels_match_twins(cases: list[Case], device: torch.device) -> None:
    require("triton", device)
    from moekit.kernels.checks import check

    for case in cases:
        check(case, device)


def _hopper_matches_twins(cases: list[Case], device: torch.device) -> None:
    require("triton", device)
    if architecture(device) != 90:
        raise NotRun("needs an sm90 GPU, such as an H100. This one runs the portable kernels")
    _kernels_match_twins(cases, device)


def _tuned_shapes_match_float64(device: torch.device) -> str:
    require("triton", device)
    from moekit.cli.doctor.tuned_shapes import match_float64

    return match_float64(device)


def _exchange(ranks: int, device: torch.device) -> Check:
    if device.type == "cuda" and not dist.is_nccl_available():
        return Check(partial(_leave_out, "needs a torch that was built with NCCL"))
    if device.type == "cuda" and torch.cuda.device_count() < ranks:
        return Check(partial(_leave_out, f"needs {ranks} GPUs, and torch sees {torch.cuda.device_count()}"))
    return Check(partial(layer.exchanges_rows, device), group_size=ranks)


def _leave_out(reason: str) -> None:
    raise NotRun(reason)


# The checks run in other processes, so that a crash or a hang in a kernel becomes a line of the report.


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
        work = partial(_run_checks, {name: checks[name] for name in batch}, torch.device(device))
        try:
            for finding in launch(work, ranks[batch[0]], environment=environment, deadline=deadline):
                pending.remove(finding.name)
                yield finding
                if finding.status == "FAILED" or finding.name == batch[-1]:
                    break  # the process may now be broken, so do not wait for it to leave
        except (RankFailed, TimeoutError) as error:
            yield Finding(pending.pop(0), "FAILED", str(error))


def _run_checks(checks: dict[str, Check], device: torch.device, worker: Worker) -> Iterator[Finding]:
    """It stops after a failure, which may have broken its CUDA context."""
    join = cache(partial(join_group, worker.rank, worker.world_size, device.type, worker.folder / "store"))
    for name, check in checks.items():
        start = time.monotonic()
        rank = join() if check.group_size else Rank(device)
        status, reason = _outcome(check, rank)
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
