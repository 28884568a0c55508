"""The dtypes in which the kernels compute, and expert ids in whatever integer dtype a caller stores them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

GPU_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # that Triton and torch's grouped GEMM take

# Elementwise maths and sums run in at least fp32.
working_dtype: Callable[[torch.dtype], torch.dtype] = partial(torch.promote_types, torch.float32)


def is_integer(ids: Tensor) -> bool:
    return not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool)


def as_int64(ids: Tensor) -> Tensor:
    wide = ids.long()
    if ids.dtype == torch.uint64:  # the largest would wrap round to -1, and pass for an unused slot
        return wide.masked_fill(wide < 0, torch.iinfo(torch.int64).max)
    return wide


def as_routes(ids: Tensor, num_tokens: int, k: int, device: torch.device) -> Tensor:
    """[..., k] -> [T, k] int64."""
    if not is_integer(ids) or ids.shape[-1:] != (k,) or ids.numel() != num_tokens * k:
        raise ValueError(f"expert_ids must be integers [{num_tokens}, {k}], but are {ids.dtype} {list(ids.shape)}.")
    return as_int64(ids.to(device)).reshape(num_tokens, k)
