"""Running whole tasks side by side on torch's own OpenMP threads, where each op then keeps to one core.

Spreading every small op over all cores moves its data between their caches, and gains next to nothing. A pool
of our own would not do: torch's threads spin for milliseconds after each op, and would compete with it.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")
_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def available() -> int:
    """How many tasks can run at once."""
    return torch.get_num_threads() if _openmp() else 1


def side_by_side(work: Callable[[Task], Result], finish: Callable[[Result], object], tasks: Sequence[Task]) -> None:
    """`finish(work(task))` for each task. The calls of `finish` come one at a time and in the tasks' order."""
    waiting = iter(enumerate(tasks))
    inference = torch.is_inference_mode_enabled()
    ready: dict[int, Result] = {}
    errors: list[BaseException] = []
    finishing = threading.Lock()
    finished = 0

    def serve(_: object) -> None:
        nonlocal finished
        try:
            torch.get_num_threads()  # a thread's first op would undo the next line
            _openmp().omp_set_num_threads(1)  # until the parallel region ends
            with torch.inference_mode(inference), torch.no_grad():
                for number, task in waiting:
                    if errors:
                        return
                    ready[number] = work(task)
                    with finishing:
                        while finished in ready:
                            finish(ready.pop(finished))
                            finished += 1
        except BaseException as error:  # ctypes would print it and carry on
            errors.append(error)

    _openmp().GOMP_parallel(_Body(serve), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    if finished != len(tasks):
        raise RuntimeError("The cpu back end's threads stopped before their work was done.")


@cache
def _openmp() -> Any:
    """The runtime that torch is linked to, or None. GNU's, LLVM's and Intel's all have this entry point."""
    library = ctypes.CDLL(torch._C.__file__)
    return library if torch.backends.openmp.is_available() and hasattr(library, "GOMP_parallel") else None
