"""Which module does a job: the Triton kernels, or plain torch.

The ops ask as they run, so a compiled graph holds no choice, and Triton is imported only when it is wanted.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.distributed.placement import ExpertPlacement
from moekit.kernels import dispatch, eager, first_use, fp8, grouped_mm, permutation, routing, totals
from moekit.kernels.cases import (
    Case,
    DispatchCase,
    ExpertsCase,
    Fp8Case,
    RoutingCase,
    RowsCase,
    SortingCase,
    TotalsCase,
    shrunk,
)
from moekit.kernels.operands import Call, Needs

_GPU_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class ExpertsBackend(NamedTuple):
    module: str  # with `forward` and `backward`, as operands.py defines them
    obstacle: Callable[[Call], str | None]  # why it cannot run a call, or None if it can
    suits_auto: Callable[[Call, bool, Needs | None], bool]  # takes the arguments of `for_experts`


def _obstacle_to_triton(call: Call) -> str | None:
    if call.x.dtype not in _GPU_DTYPES:
        return _lacks(call.x.dtype)
    if not call.activation.is_named:
        return "has only the activations SiLU, GELU, tanh GELU, quick GELU, ReLU and squared ReLU"
    return None


def _obstacle_to_grouped_mm(call: Call) -> str | None:
    count = len(call.experts.weight1)
    if call.x.is_cuda and count > grouped_mm.MAX_CUDA_EXPERTS:
        return f"takes at most {grouped_mm.MAX_CUDA_EXPERTS} experts on a GPU, not {count}"
    return too_old(call.x.device) if call.x.dtype in _GPU_DTYPES else _lacks(call.x.dtype)


def _triton_suits(call: Call, keep_z: bool, needs: Needs | None) -> bool:
    return _use_triton("auto", call.x, lambda: ExpertsCase.like(call, keep_z, needs))


# "auto" takes the first that suits a call and can run it.
EXPERTS_BACKENDS = {
    "triton": ExpertsBackend("triton.experts", _obstacle_to_triton, _triton_suits),
    "grouped_mm": ExpertsBackend("grouped_mm", _obstacle_to_grouped_mm, lambda call, *_: on_gpu(call.x)),
    "cpu": ExpertsBackend("cpu.experts", lambda call: None, lambda *_: True),
}
latest_choice = {"auto": "cpu"}  # for messages. Decoding on a CPU takes a shortcut, and makes no choice


def for_experts(backend: str, call: Call, keep_z: bool, needs: Needs | None = None) -> ModuleType:
    """The back end for forward or, given `needs`, for backward."""
    if backend == "auto":
        able = ((name, each) for name, each in EXPERTS_BACKENDS.items() if not each.obstacle(call))
        latest_choice["auto"], chosen = next(pair for pair in able if pair[1].suits_auto(call, keep_z, needs))
        return _load(chosen.module)
    chosen = EXPERTS_BACKENDS[backend]
    if obstacle := chosen.obstacle(call) or (backend == "triton" and triton_obstacle(call.x.device)):
        raise _refusal(backend, obstacle)
    return _load(chosen.module)


def is_on_host(backend: str, x: Tensor) -> bool:
    """Whether the `cpu` back end's shortcuts for CPU tensors may be taken."""
    return x.is_cpu and (backend == "cpu" or (backend == "auto" and not on_gpu(x)))


def for_routing(backend: str, logits: Tensor, rule: routing.TopKRule, padded: bool, biased: bool) -> ModuleType:
    """`route` and `route_backward`. The kernel holds a row of logits in registers, so torch takes longer ones."""
    groups, size = rule.lanes(logits.shape[1])
    possible = logits.dtype in _GPU_DTYPES and groups * size <= routing.MOST_LANES
    wanted = possible and _use_triton(
        backend, logits, lambda: RoutingCase(logits.dtype, logits.shape[1], rule._replace(scale=2.5), padded, biased)
    )
    return _load("triton.route") if wanted else routing


def for_sorting(backend: str, groups: Tensor) -> ModuleType:
    """`sort_slots`."""
    if is_on_host(backend, groups):
        return _load("cpu.permutation")
    return _load("triton.sort") if _use_triton(backend, groups, lambda: SortingCase(groups.dtype)) else permutation


def for_rows(backend: str, rows: Tensor, slot_to_row: Tensor) -> ModuleType:
    """`gather_rows` and `sum_rows`."""
    if is_on_host(backend, rows):
        return _load("cpu.permutation")
    wanted = rows.dtype in _GPU_DTYPES and _use_triton(backend, rows, lambda: RowsCase.like(rows, slot_to_row))
    return _load("triton.rows") if wanted else permutation


def for_dispatch(backend: str, per_slot: Tensor, placement: ExpertPlacement, k: int) -> ModuleType:
    """`count_by_owner`, `distinct_owners` and `split_routes`. They are no ops, so a tracer sees the torch ones."""
    wanted = eager.is_plain(per_slot) and _use_triton(backend, per_slot, lambda: DispatchCase(placement, k))
    return _load("triton.dispatch") if wanted else dispatch


def for_fp8(backend: str, rows: Tensor, gathers: bool) -> ModuleType:
    """`quantise_rows` and `restore_rows`, which are no ops either."""
    possible = rows.dtype in _GPU_DTYPES and eager.is_plain(rows)
    wanted = possible and _use_triton(backend, rows, lambda: Fp8Case(rows.dtype, shrunk(rows.shape[1]), gathers))
    return _load("triton.fp8") if wanted else fp8


def for_totals(backend: str, counts: Tensor, case: Callable[[], TotalsCase]) -> ModuleType:
    """`add_to_totals`."""
    return _load("triton.totals") if _use_triton(backend, counts, case) else totals


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def triton_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    try:
        interpreted = _load("triton.portable").INTERPRETED.value
    except ImportError as error:
        return f"needs Triton, which does not load ({error})"
    if interpreted:  # it copies only its arguments to the host, and per-expert weights are not among them
        return None if device.type == "cpu" else "takes only CPU tensors while TRITON_INTERPRET=1 is set"
    if device.type != "cuda" or torch.version.hip:
        return "needs an NVIDIA GPU, or TRITON_INTERPRET=1 to run on CPU tensors"
    return too_old(device)


def _use_triton(backend: str, tensor: Tensor, case: Callable[[], Case]) -> bool:
    if backend == "triton":
        if obstacle := triton_obstacle(tensor.device):
            raise _refusal(backend, obstacle)
        return True
    if backend != "auto" or not on_gpu(tensor) or too_old(tensor.device) or torch.version.hip:
        return False
    return first_use.passes(case(), tensor.device, triton_obstacle)


def too_old(device: torch.device) -> str | None:
    old = device.type == "cuda" and _capability(device) < (8, 0)
    return "needs a GPU of compute capability 8.0 or more" if old else None


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@cache
def _load(name: str) -> ModuleType:
    return import_module(f"moekit.kernels.{name}")


def _lacks(dtype: torch.dtype) -> str:
    return f"has no {str(dtype).removeprefix('torch.')}"


def _refusal(backend: str, obstacle: str) -> ValueError:
    return ValueError(f"backend={backend!r} {obstacle}. Use backend='auto'.")
