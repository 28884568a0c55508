"""The adapters' narrow products, on the kernels of the wide ones."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from moekit.kernels.low_rank import Gemms
from moekit.kernels.operands import Call
from moekit.kernels.triton.plan import plan_tiles
from moekit.kernels.triton.project import project
from moekit.kernels.triton.tiles import UNALIGNED
from moekit.kernels.triton.weight_gradient import Rows, weight_gradient


def narrow_gemms(
    call: Call, project: Callable[..., Tensor] = project, weight_gradient: Callable[..., Any] = weight_gradient
) -> Gemms:
    """On the small tiles that take any rank. The last two arguments may be the kernels' twins."""
    plan = plan_tiles(call.permutation, UNALIGNED)
    return Gemms(
        times=lambda rows, matrices: project(rows, matrices, True, None, call.weights, plan),
        gradient=lambda out, left, right: weight_gradient(out, Rows(left), Rows(right), plan, accumulate=False),
    )
