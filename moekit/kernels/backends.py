"""Choosing between the Triton kernels and plain torch, once for each kind of call.

A user's GPU may be the first that a kernel meets, so `backend="auto"` checks each one before trusting it.
The ops ask as they run, so a compiled graph holds no choice, and Triton is imported only when it is wanted.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

from moekit.io.messages import one_line
from moekit.kernels import eager
from moekit.kernels.dtypes import GPU_DTYPES

Function = TypeVar("Function", bound=Callable[..., Any])
# A small stand-in for real calls, on which checks.py compares a kernel with its torch twin. It keeps what Triton
# specialises the kernel on, so that the check runs the machine code that the calls will.
Case = Any  # a named tuple

_SIZES = {"hidden", "inner", "width", "rank"}  # the fields of a case that are shrunk
_RETRY_SECONDS = 60
_MOST_GROUPED_MM_EXPERTS = 1023  # torch's CUDA kernel sets up its groups in a single thread block

_passed: set[tuple[type, Case, torch.device]] = set()  # with the type, since tuples of two types may be equal
_failed: set[torch.device] = set()
_not_before: dict[Case, float] = {}  # when to try again, by `time.monotonic`
_clear_choices: list[Callable[[], None]] = []

latest_choice = {"auto": "cpu"}  # of the experts, for messages. Decoding on a CPU takes a shortcut, and makes no choice


class TritonChoice(dict):
    """`choice[backend, device, *kind]` is the module that has a job's kernels, or None if torch does the job.

    `case_of(*kind)` gives the `Case` at full size, or None if the kernels cannot take such calls.
    It is a dict so that asking again costs no Python call.
    """

    def __init__(self, module: str, case_of: Callable[..., Case | None]) -> None:
        self.module = module
        self.case_of = case_of
        _clear_choices.append(self.clear)

    def __missing__(self, key: tuple) -> ModuleType | None:
        backend, device, *kind = key
        case = _to_check(self.case_of(*kind))
        if case is None or not may_use_triton(backend, device):
            self[key] = None
        elif backend == "triton" or _check_once(case, device):
            self[key] = load(self.module)
        elif eager.is_capturing(device) and device not in _failed and case not in _not_before:
            _warn(
                "moekit's Triton kernels were first used inside a CUDA graph capture, where they cannot be checked. "
                "Run the layer once before capturing it."
            )
            return load(self.module)
        return self.get(key)  # a check that has not passed leaves no entry, so the next call asks again


def chosen_once(function: Function) -> Function:
    """`functools.cache`, for an answer that `forget_choices` has to drop."""
    cached = cache(function)
    _clear_choices.append(cached.cache_clear)
    return cast(Function, cached)


def forget_choices() -> None:
    """Start again as a new process would, with no choice made and no kernel checked."""
    for state in (_passed, _failed, _not_before):
        state.clear()
    for clear in _clear_choices:
        clear()


def on_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


@chosen_once
def is_on_host(backend: str, device: torch.device) -> bool:
    """Whether the `cpu` back end's shortcuts for CPU tensors may be taken."""
    return device.type == "cpu" and (backend == "cpu" or (backend == "auto" and not on_gpu(device)))


@chosen_once
def for_experts(
    backend: str, device: torch.device, dtype: torch.dtype, is_named: bool, num_experts: int
) -> tuple[ModuleType | None, str]:
    """The `triton` back end if it may be used, and the name of the one that runs otherwise."""
    reasons = {"triton": None, "grouped_mm": too_old(device)}  # why each cannot run such a call
    if not is_named:
        reasons["triton"] = "has only the activations SiLU, GELU, tanh GELU, quick GELU, ReLU and squared ReLU"
    if dtype not in GPU_DTYPES:
        reasons = dict.fromkeys(reasons, f"has no {str(dtype).removeprefix('torch.')}")
    if device.type == "cuda" and num_experts > _MOST_GROUPED_MM_EXPERTS:
        reasons["grouped_mm"] = f"takes at most {_MOST_GROUPED_MM_EXPERTS} experts on a GPU, not {num_experts}"
    if reason := reasons.get(backend):
        raise refusal(backend, reason)

    uses_triton = not reasons["triton"] and may_use_triton(backend, device)
    triton = load("experts.triton.passes") if uses_triton else None
    if backend != "auto":
        return triton, backend
    return triton, "grouped_mm" if on_gpu(device) and not reasons["grouped_mm"] else "cpu"


def may_use_triton(backend: str, device: torch.device) -> bool:
    """A back end that was named and cannot run is an error. "auto" warns, where it would have used Triton."""
    if backend == "triton":
        if reason := why_no_triton(device):
            raise refusal(backend, reason)
        return True
    if backend != "auto" or not on_gpu(device) or device in _failed or too_old(device) or torch.version.hip:
        return False
    if reason := why_no_triton(device):
        _give_up(device, reason)
    return not reason


def why_no_triton(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    try:
        interpreted = load("launch").INTERPRETED.value
    except ImportError as error:
        return f"needs Triton, which does not load ({error})"
    if interpreted:  # it copies only its arguments to the host, and per-expert weights are not among them
        return None if device.type == "cpu" else "takes only CPU tensors while TRITON_INTERPRET=1 is set"
    if device.type != "cuda" or torch.version.hip:
        return "needs an NVIDIA GPU, or TRITON_INTERPRET=1 to run on CPU tensors"
    return too_old(device)


def too_old(device: torch.device) -> str | None:
    old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return "needs a GPU of compute capability 8.0 or more" if old else None


def refusal(backend: str, reason: str) -> ValueError:
    return ValueError(f"backend={backend!r} {reason}. Use backend='auto'.")


def load(name: str) -> ModuleType:
    return import_module(f"moekit.kernels.{name}")


def shrunk(size: int) -> int:
    """For a `Case`: large enough to fill every kernel's pipeline, and with the same remainder by each tile's size."""
    return min(size, 512 + size % 128)


# The check on first use


def _to_check(case: Case | None) -> Case | None:
    """`case` with its sizes shrunk, or None if no kernel takes its `dtype`."""
    if case is None or getattr(case, "dtype", torch.float32) not in GPU_DTYPES:
        return None
    return case._replace(**{name: shrunk(getattr(case, name)) for name in _SIZES.intersection(case._fields)})


def _check_once(case: Case, device: torch.device) -> bool:
    """Whether `case` has passed. After one failure, no call on that device uses the kernels."""
    if (type(case), case, device) in _passed:
        return True
    # A comparison waits for the device, which would end a capture.
    if time.monotonic() < _not_before.get(case, 0) or eager.is_capturing(device):
        return False
    try:
        # A new thread has none of the caller's autocast, autograd, dispatch modes or graph memory pool.
        with _syncs_allowed(device), ThreadPoolExecutor(1) as thread:
            problem = thread.submit(find_problem, case, device).result()
    except OSError as error:  # such as a full disk under Triton's cache, which is no failure of the kernels
        _put_off(case, error)
        return False
    if problem:
        _give_up(device, problem, getattr(case, "tiles_file", None))
    else:
        _passed.add((type(case), case, device))
    return not problem


def find_problem(case: Case, device: torch.device) -> str | None:
    try:
        load("checks").check(case, device)
    except (torch.OutOfMemoryError, OSError):
        raise  # which say nothing about the kernels
    except Exception as error:  # Triton's compiler, ptxas and the driver have no common class
        return f"failed its check ({type(error).__name__}: {one_line(error)[-400:]})"
    return None


def _give_up(device: torch.device, problem: str, tiles_file: object = None) -> None:
    _failed.add(device)
    for clear in _clear_choices:
        clear()
    advice = "`moekit doctor` prints a full report."
    if tiles_file:
        advice = f"Its tiles are from {tiles_file}. Move that file away to use the default ones."
    _warn(
        f"moekit will use its slower grouped_mm back end on {device}, because the triton back end {problem}. {advice}"
    )


def _put_off(case: Case, error: OSError) -> None:
    if not _not_before:
        _warn(
            f"moekit could not compile a Triton kernel ({one_line(error)}). "
            f"It uses slower kernels for now, and tries again every {_RETRY_SECONDS} seconds."
        )
    _not_before[case] = time.monotonic() + _RETRY_SECONDS


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


@contextmanager
def _syncs_allowed(device: torch.device) -> Iterator[None]:
    """A user who has told torch to refuse host syncs means those of the layer, and not those of this check."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
