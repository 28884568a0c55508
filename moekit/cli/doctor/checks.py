"""What `moekit doctor` asks of a machine."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from moekit.cli.doctor import layer, tuned_shapes
from moekit.cli.doctor.layer import BF16, FP16, FP32, NotRun, require
from moekit.distributed.placement import ExpertPlacement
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
    checks["triton: tuned shapes against float64"] = Check(partial(tuned_shapes.match_float64, device))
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


def _exchange(ranks: int, device: torch.device) -> Check:
    if device.type == "cuda" and not dist.is_nccl_available():
        return Check(partial(_leave_out, "needs a torch that was built with NCCL"))
    if device.type == "cuda" and torch.cuda.device_count() < ranks:
        return Check(partial(_leave_out, f"needs {ranks} GPUs, and torch sees {torch.cuda.device_count()}"))
    return Check(partial(layer.exchanges_rows, device), group_size=ranks)


def _leave_out(reason: str) -> None:
    raise NotRun(reason)
