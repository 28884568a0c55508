"""Which module does a job: the Triton kernels, or plain torch.

The ops ask as they run, so a compiled graph holds no choice, and Triton is imported only when it is wanted.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from moekit.kernels import first_use, grouped_mm, permutation, routing
from moekit.kernels.cases import Case, ExpertsCase, RoutingCase, RowsCase, SortingCase
from moekit.kernels.cpu import experts as cpu
from moekit.kernels.operands import Call, Needs

_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def for_experts(backend: str, call: Call, keep_z: bool, needs: Needs | None = None) -> ModuleType:
    """A back end, as operands.py defines one, for forward or, given `needs`, for backward."""
    x = call.x
    obstacle = None if x.dtype in _TRITON_DTYPES else f"has no {str(x.dtype).removeprefix('torch.')}"
    if backend == "triton" and (obstacle or not call.activation.is_named):
        raise _refusal(backend, obstacle or "has only the activations SiLU, GELU, quick GELU, ReLU and squared ReLU")
    possible = not obstacle and call.activation.is_named
    if possible and _use_triton(backend, x, lambda: ExpertsCase.like(call, keep_z, needs)):
        return _triton("experts")

    if x.is_cuda and (count := len(call.experts.weight1)) > grouped_mm.MAX_CUDA_EXPERTS:
        obstacle = f"takes at most {grouped_mm.MAX_CUDA_EXPERTS} experts on a GPU, not {count}"
    obstacle = obstacle or too_old(x.device)
    if backend == "grouped_mm" and obstacle:
        raise _refusal(backend, obstacle)
    return grouped_mm if backend == "grouped_mm" or (backend == "auto" and on_gpu(x) and not obstacle) else cpu


def can_decode(backend: str, x: Tensor) -> bool:
    """Whether the `cpu` back end's shortcut for one token may be taken."""
    return x.is_cpu and (backend == "cpu" or (backend == "auto" and not on_gpu(x)))


def for_routing(backend: str, logits: Tensor, rule: routing.Rule, padded: bool, biased: bool) -> ModuleType:
    """`route` and `route_backward`. The kernel holds a row of logits in registers, so torch takes longer ones."""
    groups, size = rule.lanes(logits.shape[1])
    possible = logits.dtype in _TRITON_DTYPES and groups * size <= routing.MOST_LANES
    wanted = possible and _use_triton(
        backend, logits, lambda: RoutingCase(logits.dtype, logits.shape[1], rule._replace(scale=2.5), padded, biased)
    )
    return _triton("route") if wanted else routing


def for_sorting(backend: str, groups: Tensor) -> ModuleType:
    """`sort_slots`."""
    return _triton("sort") if _use_triton(backend, groups, lambda: SortingCase(groups.dtype)) else permutation


def for_rows(backend: str, rows: Tensor, slot_to_row: Tensor) -> ModuleType:
    """`gather_rows` and `sum_rows`."""
    wanted = rows.dtype in _TRITON_DTYPES and _use_triton(backend, rows, lambda: RowsCase.like(rows, slot_to_row))
    return _triton("rows") if wanted else permutation


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def triton_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    try:
        interpreted = _triton("portable").INTERPRETED.value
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
    old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return "needs a GPU of compute capability 8.0 or more" if old else None


def _triton(name: str) -> ModuleType:
    return import_module(f"moekit.kernels.triton.{name}")


def _refusal(backend: str, obstacle: str) -> ValueError:
    return ValueError(f"backend={backend!r} {obstacle}. Use backend='auto'.")
