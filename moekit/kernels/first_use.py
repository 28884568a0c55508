"""A user's GPU may be the first that a kernel meets, so `backend="auto"` tries each one out before trusting it."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from moekit.io.messages import one_line
from moekit.kernels.cases import Case

_passed: set[tuple[Case, torch.device]] = set()
_failed: set[torch.device] = set()


def passes(case: Case, device: torch.device, obstacle: Callable[[torch.device], str | None]) -> bool:
    """Whether calls like `case` may use the kernels. After one failure, none on that device may."""
    if device in _failed:
        return False
    if (case, device) in _passed:
        return True
    problem = obstacle(device)
    if not problem and _is_capturing(device):  # a comparison would wait for the device, and so end the capture
        warnings.warn(
            "moekit's Triton kernels were first used inside a CUDA graph capture, where they cannot be checked. "
            "Run the layer once before capturing it.",
            stacklevel=1,
        )
        return True
    # A new thread has none of the caller's autocast, autograd, dispatch modes or graph memory pool.
    with _syncs_allowed(device), ThreadPoolExecutor(1) as thread:
        problem = problem or thread.submit(_find_problem, case, device).result()
    if problem:
        _failed.add(device)
        warnings.warn(
            f"moekit will use its slower grouped_mm back end on {device}, because the triton back end {problem}. "
            "`moekit doctor` prints a full report.",
            stacklevel=1,
        )
        return False
    _passed.add((case, device))
    return True


def _find_problem(case: Case, device: torch.device) -> str | None:
    try:
        from moekit.kernels.triton.checks import check

        check(case, device)
    except torch.OutOfMemoryError:
        raise  # which says nothing about the kernels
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


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
