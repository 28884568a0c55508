"""Which of torch's GEMMs the `cpu` back end uses. They differ in speed by more than anything else does."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from moekit.kernels.activations import working_dtype

# Below these sizes oneDNN's set-up costs more than it saves.
_ONEDNN_LEAST_INNER = 32
_ONEDNN_LEAST_PRODUCTS = 2**22
_FEW_ROWS = 32  # take about as long as one, since reading the matrix is most of the work


def gemm_dtype(x: Tensor) -> torch.dtype:
    """On a processor without 16-bit GEMMs, torch emulates them many times slower than it runs fp32 ones."""
    return working_dtype(x.dtype) if x.is_cpu and not _has_native_gemm(x.dtype) else x.dtype


def elementwise_dtype(gemm: torch.dtype) -> torch.dtype:
    """bf16 has fp32's range, so it can save the casts. In fp16 a product could overflow before it is scaled."""
    return gemm if gemm == torch.bfloat16 else working_dtype(gemm)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, in the dtype of `left`."""
    if right.dtype != left.dtype:
        right = right.to(left.dtype)
    if not _suits_onednn(left, right):
        return left.mm(right)
    right = right if right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, None, "none", [], "")


def multiply(out: Tensor, left: Tensor, right: Tensor, accumulate: bool = False) -> None:
    """Write, or add, `left @ right` into `out`."""
    if accumulate:
        out.add_(matmul(left, right))
    elif out.dtype == left.dtype == right.dtype and not _suits_onednn(left, right):
        torch.mm(left, right, out=out)
    else:
        out.copy_(matmul(left, right))


def goes_to_onednn(x: Tensor, rows: int, matrix: Tensor) -> bool:
    """Whether oneDNN would multiply this many rows of `x` by `matrix`. torch gives it all 16-bit GEMMs."""
    return x.is_cpu and (gemm_dtype(x).itemsize == 2 or (_onednn_beats_mkl() and _is_large(rows, matrix)))


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if torch.compiler.is_compiling() or not _onednn_beats_mkl() or left.dtype != torch.float32 or not left.is_cpu:
        return False
    rows, inner = left.shape
    return inner >= _ONEDNN_LEAST_INNER and _is_large(rows, right) and bool(torch.backends.mkldnn.enabled)


def _is_large(rows: int, matrix: Tensor) -> bool:
    return max(rows, _FEW_ROWS) * matrix.numel() >= _ONEDNN_LEAST_PRODUCTS


@cache
def _onednn_beats_mkl() -> bool:
    """torch gives fp32 to MKL, which does not use AVX-512 on AMD's processors. With only AVX2, MKL is the faster."""
    info = Path("/proc/cpuinfo")
    has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and info.exists() and "AuthenticAMD" in info.read_text()


@cache
def _has_native_gemm(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and torch.ops.mkldnn._is_mkldnn_fp16_supported()
