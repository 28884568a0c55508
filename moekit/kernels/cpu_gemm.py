"""Which of torch's GEMMs the `cpu` back end uses. They differ in speed by more than anything else does."""

from functools import cache

import torch
from torch import Tensor

from moekit.kernels.activations import working_dtype

# Below these sizes oneDNN's set-up costs more than it saves.
_ONEDNN_MIN_ROWS, _ONEDNN_MIN_PRODUCTS = 32, 2**24


def gemm_dtype(x: Tensor) -> torch.dtype:
    """On a processor without 16-bit GEMMs, torch emulates them many times slower than it runs fp32 ones."""
    return working_dtype(x.dtype) if x.is_cpu and not _has_native_gemm(x.dtype) else x.dtype


def times_weight(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight`, in the dtype of `rows`. For fp32 torch would use MKL, which is slower on AMD."""
    weight = weight.to(rows.dtype)
    large = len(rows) >= _ONEDNN_MIN_ROWS and len(rows) * weight.numel() >= _ONEDNN_MIN_PRODUCTS
    if large and rows.is_cpu and rows.dtype == torch.float32 and _has_onednn() and torch.backends.mkldnn.enabled:
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), dense.T, None, "none", [], "")
    return rows @ weight


def weight_gradient(out: Tensor, left: Tensor, right: Tensor) -> None:
    """`out[:] = leftᵀ @ right`, with no temporary where the dtypes agree."""
    if out.dtype == left.dtype:
        torch.mm(left.T, right, out=out)
    else:
        out.copy_(left.T @ right)


@cache
def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@cache
def _has_native_gemm(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and torch.ops.mkldnn._is_mkldnn_fp16_supported()
