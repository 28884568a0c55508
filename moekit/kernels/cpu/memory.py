"""Large tensors on huge pages. Touching fresh memory in 4 KiB pages can cost as much as the GEMM that fills it."""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2**21  # bytes
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """As `like.new_empty`. Only pages that lie wholly inside the tensor are affected."""
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and _ADVICE is not None:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        size = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size), _ADVICE)
    return tensor


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else empty(tensor, *tensor.shape, dtype=dtype).copy_(tensor)
