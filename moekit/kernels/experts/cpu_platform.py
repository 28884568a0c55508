"""What the `cpu` back end asks of this machine: which of torch's GEMMs to use, huge pages, and threads."""

import ctypes
import math
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moekit import torch_internals
from moekit.kernels.backends import chosen_once
from moekit.kernels.dtypes import working_dtype

Task = TypeVar("Task")
Result = TypeVar("Result")

HUGE_PAGE = 2**21  # bytes
FEW_ROWS = 32  # take about as long as one, since reading the matrix is most of the work
# Below these sizes oneDNN's set-up costs more than it saves.
_ONEDNN_LEAST_INNER = 32
_ONEDNN_LEAST_PRODUCTS = 2**22
_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Arithmetic(NamedTuple):
    gemm: torch.dtype
    elementwise: torch.dtype
    onednn_from: float  # the fewest products for which oneDNN runs a GEMM


@chosen_once
def arithmetic_for(dtype: torch.dtype, is_cpu: bool) -> Arithmetic:
    # On a processor without 16-bit GEMMs, torch emulates them many times slower than it runs fp32 ones.
    is_native = not is_cpu or (torch.backends.mkldnn.is_available() and torch_internals.onednn_supports(dtype))
    gemm = dtype if is_native else working_dtype(dtype)
    # bf16 has fp32's range, so it can save the casts. In fp16 a product could overflow before it is scaled.
    elementwise = gemm if gemm == torch.bfloat16 else working_dtype(gemm)
    if is_cpu and gemm.itemsize == 2:  # torch gives all of those to oneDNN
        return Arithmetic(gemm, elementwise, 0)
    return Arithmetic(gemm, elementwise, _ONEDNN_LEAST_PRODUCTS if is_cpu and onednn_beats_mkl() else math.inf)


def matmul(left: Tensor, right: Tensor, rows: int | None = None) -> Tensor:
    """`left @ right`, in the dtype of `left`. The library is the one for that many `rows`, by default its own."""
    if right.dtype != left.dtype:
        right = right.to(left.dtype)
    if not _suits_onednn(left, right, rows):
        return left.mm(right)
    right = right if right.T.is_contiguous() else right.contiguous()
    return torch_internals.onednn_linear(left.contiguous(), right.T)


def multiply(left: Tensor, right: Tensor, *, out: Tensor, rows: int | None = None) -> Tensor:
    """As `torch.mm`, for any dtypes and on the faster GEMM."""
    if out.dtype == left.dtype == right.dtype and not _suits_onednn(left, right, rows):
        return torch.mm(left, right, out=out)
    return out.copy_(matmul(left, right, rows))


def _suits_onednn(left: Tensor, right: Tensor, rows: int | None = None) -> bool:
    if not left.is_cpu or left.dtype != torch.float32 or torch.compiler.is_compiling() or not onednn_beats_mkl():
        return False
    own_rows, inner = left.shape
    rows = rows or own_rows
    is_large = inner >= _ONEDNN_LEAST_INNER and max(rows, FEW_ROWS) * right.numel() >= _ONEDNN_LEAST_PRODUCTS
    return is_large and bool(torch.backends.mkldnn.enabled)


@cache
def onednn_beats_mkl() -> bool:
    """torch gives fp32 to MKL, which does not use AVX-512 on AMD's processors. With only AVX2, MKL is the faster."""
    info = Path("/proc/cpuinfo")
    has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and info.exists() and "AuthenticAMD" in info.read_text()


def advise_huge_pages(tensor: Tensor) -> None:
    """Touching fresh memory in 4 KiB pages can cost as much as the GEMM that fills it. Only Linux takes the advice."""
    if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is not None:
        skipped = -tensor.data_ptr() % HUGE_PAGE  # only pages that lie wholly inside the tensor
        size = (tensor.nbytes - skipped) // HUGE_PAGE * HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size), advice)


def count_threads() -> int:
    """How many tasks can run at once."""
    return torch.get_num_threads() if _openmp() else 1


def side_by_side(work: Callable[[Task], Result], finish: Callable[[Result], object], tasks: Sequence[Task]) -> None:
    """`finish(work(task))` for each task. The calls of `finish` come one at a time and in the tasks' order.

    The tasks run on torch's own OpenMP threads, where each op then keeps to one core. Spreading every small op over
    all cores moves its data between their caches, and gains next to nothing. A pool of our own would not do: torch's
    threads spin for milliseconds after each op, and would compete with it.
    """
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


@contextmanager
def one_mkl_thread() -> Iterator[None]:
    """Even where it gets only one, MKL would cut a GEMM up for as many threads as torch has."""
    set_threads = getattr(_openmp(), "MKL_Set_Num_Threads_Local", lambda _: 0)
    before = set_threads(1)
    try:
        yield
    finally:
        set_threads(before)


@cache
def _openmp() -> Any:
    """The runtime that torch is linked to, or None. GNU's, LLVM's and Intel's all have this entry point."""
    library = ctypes.CDLL(torch_internals.EXTENSION_PATH)
    return library if torch.backends.openmp.is_available() and hasattr(library, "GOMP_parallel") else None
