"""Judging a result against what it should be."""

from typing import Any

import torch
from torch import Tensor

# The largest error that rounding explains, as a share of the largest value. TF32 has fp16's precision.
ROUNDING = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


class Mismatch(Exception):
    """A result is not what it should be."""


def compare(name: str, actual: Any, expected: Any, rounding: float = 0.0) -> None:
    """Raise a `Mismatch` unless tensors, or tuples of them, agree. Integers must be equal."""
    results = [(actual, expected)] if isinstance(expected, Tensor) else zip(actual, expected, strict=True)
    for index, (ours, theirs) in enumerate(results):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise Mismatch(f"result {index} of {name} is {ours.dtype} {list(ours.shape)}")
        if theirs.numel():
            error = float((ours.double() - theirs.double()).abs().max())
            allowed = rounding * float(theirs.abs().max()) if theirs.is_floating_point() else 0
            if not error <= allowed:
                raise Mismatch(f"result {index} of {name} is off by {error:.3g}, where {allowed:.3g} is allowed")
