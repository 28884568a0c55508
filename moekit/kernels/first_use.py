"""A user's GPU may be the first that a kernel meets, so `backend="auto"` tries each one out before trusting it."""

import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from moekit.io.messages import one_line
from moekit.kernels import eager
from moekit.kernels.cases import Case, ExpertsCase
from moekit.kernels.triton import tuned

_passed: set[tuple[Case, torch.device]] = set()
_failed: set[torch.device] = set()
_not_before: dict[Case, float] = {}  # when to try again, by `time.monotonic`

_RETRY_SECONDS = 60


def passes(case: Case, device: torch.device, obstacle: Callable[[torch.device], str | None]) -> bool:
    """Whether calls like `case` may use the kernels. After one failure, none on that device may.

    An error of the file system, such as a full disk under Triton's cache, is not a failure of the kernels.
    """
    if device in _failed:
        return False
    if (case, device) in _passed:
        return True
    if time.monotonic() < _not_before.get(case, 0):
        return False
    problem = obstacle(device)
    if not problem and eager.is_capturing(device):  # a comparison would wait for the device, and so end the capture
        warnings.warn(
            "moekit's Triton kernels were first used inside a CUDA graph capture, where they cannot be checked. "
            "Run the layer once before capturing it.",
            stacklevel=1,
        )
        return True
    # A new thread has none of the caller's autocast, autograd, dispatch modes or graph memory pool.
    try:
        with _syncs_allowed(device), ThreadPoolExecutor(1) as thread:
            problem = problem or thread.submit(_find_problem, case, device).result()
    except OSError as error:
        _put_off(case, error)
        return False
    if problem:
        _failed.add(device)
        warnings.warn(
            f"moekit will use its slower grouped_mm back end on {device}, because the triton back end {problem}. "
            f"{_advice(case)}",
            stacklevel=1,
        )
        return False
    _passed.add((case, device))
    return True


def _advice(case: Case) -> str:
    if isinstance(case, ExpertsCase) and tuned.is_stored(case.tiling):
        return f"Its tiles are from {tuned.path()}. Move that file away to use the default ones."
    return "`moekit doctor` prints a full report."


def _put_off(case: Case, error: OSError) -> None:
    if not _not_before:
        warnings.warn(
            f"moekit could not compile a Triton kernel ({one_line(error)}). "
            f"It uses slower kernels for now, and tries again every {_RETRY_SECONDS} seconds.",
            stacklevel=1,
        )
    _not_before[case] = time.monotonic() + _RETRY_SECONDS


def _find_problem(case: Case, device: torch.device) -> str | None:
    try:
        from moekit.kernels.triton.checks import check

        check(case, device)
    except (torch.OutOfMemoryError, OSError):
        raise  # which say nothing about the kernels
    except Exception as error:  # Triton's compiler, ptxas and the driver have no common class
        return f"failed its check ({type(error).__name__}: {one_line(error)[-400:]})"
    return None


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
