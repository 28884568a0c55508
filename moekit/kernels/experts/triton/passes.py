"""The experts' forward and backward passes, as a sequence of kernels. operands.py has the algebra."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit.kernels import eager
from moekit.kernels.experts.low_rank import Adapters, Gemms
from moekit.kernels.experts.operands import (
    Call,
    ExpertWeights,
    Factors,
    Gradients,
    Needs,
    PerExpert,
    dtype_of,
    joined,
    shape_of_one,
)
from moekit.kernels.experts.triton.choice import choose_tiling, may_run
from moekit.kernels.experts.triton.down_backward import down_backward
from moekit.kernels.experts.triton.plan import Plan, plan_tiles
from moekit.kernels.experts.triton.project import project
from moekit.kernels.experts.triton.stack import Located, locate
from moekit.kernels.experts.triton.tiles import UNALIGNED
from moekit.kernels.experts.triton.up import up
from moekit.kernels.experts.triton.weight_gradient import Rows, bias_gradient, weight_gradient
from moekit.kernels.permute.permutation_triton import sum_rows


def prepare(call: Call, backend: str, keep_z: bool, needs: Needs | None) -> tuple[Call, Any] | None:
    """The call with its tiles, and both arguments with their matrices located. None if the kernels are not trusted."""
    weight1, weight2, bias1, bias2 = call.experts
    dtype = call.x.dtype
    call = call._replace(experts=ExpertWeights(locate(weight1, dtype), locate(weight2, dtype), bias1, bias2))
    if needs and needs.later is None:  # a deferred gradient looks for its buffers when it runs
        into1, into2 = (Located(each) if isinstance(each, list) else each for each in (needs.into1, needs.into2))
        needs = needs._replace(into1=into1, into2=into2)
    tiling = choose_tiling(call, needs)
    return (call._replace(tiling=tiling), needs) if may_run(call, backend, keep_z, needs, tiling) else None


def forward(call: Call, keep_z: bool) -> tuple[Tensor, Tensor]:
    call, plan = _planned(call)
    adapters = call.adapters
    gemms = adapters and narrow_gemms(call)
    more_z = adapters.first.term(gemms, _sorted(call.x, plan)) if adapters and gemms else None
    z, scaled = up(call, plan, keep_z, more_z)
    del more_z
    rows = project(scaled, call.experts.weight2, False, call.experts.bias2, call.weights, plan)
    if adapters and gemms:
        rows += adapters.second.term(gemms, scaled)
    return rows if call.ep_invariant else sum_rows(rows, plan.permutation.slot_to_row), z


def backward(call: Call, z: Tensor, dy: Tensor, needs: Needs) -> Gradients:
    ds_dtype = call.weights.dtype
    weight1, weight2, bias1, bias2 = call.experts
    dy = dy.contiguous()
    call, plan = _planned(call, needs)
    row_to_slot, slot_to_row, _ = plan.permutation
    dx = dw1 = dw2 = db1 = db2 = None
    d_adapters = more_dx = None

    if call.adapters:
        dz, ds, scaled, more_dx, d_adapters = _down_backward_with_adapters(call, call.adapters, z, dy, plan)
    else:
        dz, ds, scaled = down_backward(call, z.contiguous(), dy, plan, needs.g)
    if any(needs.weight2):
        compute = partial(_weight_gradient, False, weight2, needs.into2, needs.parameter_dtype, plan)
        dw2 = needs.now_or_later("weight2", compute, Factors(scaled, dy, plan.permutation))
    if needs.bias2 and bias2 is not None:
        db2 = bias_gradient(Rows(dy, row_to_slot), call.weights, plan).to(bias2[0].dtype)
    del scaled

    if needs.x:
        dx = project(dz, weight1, True, None, call.weights, plan)
        dx = sum_rows(dx if more_dx is None else dx.add_(more_dx), slot_to_row)
    if any(needs.weight1):
        compute = partial(_weight_gradient, True, weight1, needs.into1, needs.parameter_dtype, plan)
        dw1 = needs.now_or_later("weight1", compute, Factors(dz, call.x, plan.permutation))
    if needs.bias1 and bias1 is not None:
        db1 = bias_gradient(Rows(dz), None, plan).to(bias1[0].dtype)
    return Gradients(dx, ds.to(ds_dtype), dw1, dw2, db1, db2, d_adapters)


def _down_backward_with_adapters(
    call: Call, adapters: Adapters, z: Tensor, dy: Tensor, plan: Plan
) -> tuple[Tensor, Tensor, Tensor, Tensor, Adapters]:
    """`down_backward`'s results, then the first adapter's part of dX [R, H], and the adapters' gradients."""
    gemms = narrow_gemms(call)
    gradients = adapters.zeros()
    dy_rows = _sorted(dy, plan)
    narrow, more_g = adapters.second.pull_back(gemms, dy_rows)
    dz, ds, scaled = down_backward(call, z.contiguous(), dy, plan, True, more_g)
    adapters.second.write_gradients(gemms, gradients.second, scaled, dy_rows, narrow)
    del dy_rows, more_g
    narrow, more_dx = adapters.first.pull_back(gemms, dz)
    adapters.first.write_gradients(gemms, gradients.first, _sorted(call.x, plan), dz, narrow)
    return dz, ds, scaled, more_dx, gradients


def narrow_gemms(
    call: Call, project: Callable[..., Tensor] = project, weight_gradient: Callable[..., Any] = weight_gradient
) -> Gemms:
    """The adapters' products, on small tiles that take any rank. The last two arguments may be the kernels' twins."""
    plan = plan_tiles(call.permutation, UNALIGNED)
    return Gemms(
        times=lambda rows, matrices: project(rows, matrices, True, None, call.weights, plan),
        gradient=lambda out, left, right: weight_gradient(out, Rows(left), Rows(right), plan, accumulate=False),
    )


def _sorted(tokens: Tensor, plan: Plan) -> Tensor:
    return tokens.index_select(0, plan.permutation.row_to_token())


def _planned(call: Call, needs: Needs | None = None) -> tuple[Call, Plan]:
    """The kernels take the parameters with any strides, and everything else contiguous.

    Forward leaves its tables on a tensor that is saved. Backward finds them unless a hook has replaced that.
    Forward never takes them, since a replayed graph may return that same tensor with new values.
    """
    call = call._replace(x=call.x.contiguous(), weights=call.weights.float().contiguous())
    tiling = call.tiling or choose_tiling(call, needs)
    ends = call.permutation.group_ends
    rows, *tables = vars(ends).get("moekit_plan", (None,))
    if needs is not None and rows == tiling.up.rows:
        return call, Plan(call.permutation, tiling, *tables)
    plan = plan_tiles(call.permutation, tiling)
    vars(ends).pop("moekit_plan", None)
    if not eager.may_be_captured(ends.device):
        vars(ends)["moekit_plan"] = (tiling.up.rows, plan.table, plan.busiest_first)
    return call, plan


def _weight_gradient(
    is_first: bool,
    weight: PerExpert,
    into: PerExpert | None,
    dtype: torch.dtype | None,
    plan: Plan,
    chunks: list[Factors],
) -> Tensor | None:
    rows, tokens, permutation = joined(chunks)
    if permutation is not plan.permutation:
        plan = plan_tiles(permutation, plan.tiling)
    gathered = Rows(tokens, permutation.row_to_slot)
    left, right = (Rows(rows), gathered) if is_first else (gathered, Rows(rows))
    if into is not None:
        weight_gradient(into, left, right, plan, accumulate=True)
        return None
    out = rows.new_empty(len(weight), *shape_of_one(weight), dtype=dtype or dtype_of(weight))
    weight_gradient(out, left, right, plan, accumulate=False)
    return out
