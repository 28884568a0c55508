"""Each kernel beside its torch twin, on a small input. The first-use check and `moekit doctor` both run these."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.kernels.backends import Case
from moekit.kernels.comparison import ROUNDING, compare
from moekit.kernels.experts.low_rank import Adapter, Gemms
from moekit.kernels.experts.operands import Call, ExpertWeights, PerExpert
from moekit.kernels.experts.triton import tiles
from moekit.kernels.experts.triton.choice import ExpertsCase
from moekit.kernels.experts.triton.down_backward import down_backward, down_backward_in_torch
from moekit.kernels.experts.triton.passes import narrow_gemms
from moekit.kernels.experts.triton.plan import Plan, plan_tiles, plan_tiles_in_torch
from moekit.kernels.experts.triton.project import multiply, project, project_in_torch
from moekit.kernels.experts.triton.up import up, up_in_torch
from moekit.kernels.experts.triton.weight_gradient import (
    Rows,
    bias_gradient,
    bias_gradient_in_torch,
    weight_gradient,
    weight_gradient_in_torch,
)
from moekit.kernels.invariant import DenseCase
from moekit.kernels.permute import fp8, fp8_triton, owners, owners_triton, permutation, permutation_triton, tree
from moekit.kernels.route import routing, routing_triton

# Several tiles with a ragged end, an idle expert, a single row and a ragged tile. The remaining slots are unused.
_GROUP_SIZES = (330, 0, 1, 40)
PROGRAMS = 3  # so few that each program of a Hopper GEMM goes on to another expert, as at full size


class Pair(NamedTuple):
    """Two functions of no arguments that should return the same tensors."""

    name: str
    kernel: Callable[[], Any]
    twin: Callable[[], Any]
    rounding: float = 0.0


def check(case: Case, device: torch.device) -> None:
    for pair in pairs(case, device):
        compare(pair.name, pair.kernel(), pair.twin(), pair.rounding)


def pairs(case: Case, device: torch.device) -> Iterator[Pair]:
    """The inputs come from a generator of their own, so the caller's random numbers stay as they are."""
    draw = _Draw(torch.Generator().manual_seed(0), device)
    if isinstance(case, permutation.SortingCase):
        groups = (draw.integers(12, 173, 3) - 1).to(case.ids_dtype)
        yield _pair("sort", permutation_triton.sort_slots, permutation.sort_in_torch, groups, 13, groups.numel())
    elif isinstance(case, routing.RoutingCase):
        yield from _routing(case, draw)
    elif isinstance(case, permutation.RowsCase):
        yield from _rows(case, draw)
    elif isinstance(case, tree.TreeCase):
        _, *order = permutation.sort_in_torch(draw.integers(case.num_groups + 1, 19, case.k) - 1, case.num_groups, 0)
        rows = draw.normal(case.dtype, 19 * case.k, case.width)
        yield _pair("tree sum", permutation_triton.sum_tree, tree.sum_tree_in_torch, rows, *order, case.sum_dtype)
    elif isinstance(case, fp8.Fp8Case):
        yield from _fp8(case, draw)
    elif isinstance(case, owners.OwnersCase):
        yield from _owners(case, draw)
    elif isinstance(case, routing.TotalsCase):
        yield _totals(case, draw)
    elif isinstance(case, DenseCase):
        yield _dense(case, draw)
    else:
        assert isinstance(case, ExpertsCase)
        call = _call(case, draw)
        plan = plan_tiles_in_torch(call.permutation, case.tiling or _default_tiling(case, device))
        yield Pair("plan", lambda: plan_tiles(*plan[:2])[2:4], lambda: plan[2:4])
        few = plan._replace(programs=PROGRAMS)
        for pair in (_backward if case.backward else _forward)(case, call, few, draw):
            yield pair._replace(rounding=_gemm_rounding(case.dtype))
        yield from _rows(permutation.RowsCase(case.dtype, case.hidden, case.k), draw, gather=False)


class _Draw(NamedTuple):
    generator: torch.Generator
    device: torch.device

    def normal(self, dtype: torch.dtype, *shape: int, scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return (values * scale).to(self.device, dtype)

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator, device="cpu").to(self.device)


def _pair(name: str, kernel: Callable[..., Any], twin: Callable[..., Any], *inputs: Any, rounding: float = 0.0) -> Pair:
    return Pair(name, partial(kernel, *inputs), partial(twin, *inputs), rounding)


def _gemm_rounding(dtype: torch.dtype) -> float:
    return ROUNDING[torch.float16 if dtype == torch.float32 and tiles.allows_tf32() else dtype]


def _dense(case: DenseCase, draw: _Draw) -> Pair:
    left = draw.normal(case.dtype, 139, case.inner)
    right = draw.normal(case.dtype, case.width, case.inner).T
    exact = (left.double() @ right.double()).to(case.out_dtype)
    rounding = _gemm_rounding(case.dtype)
    return Pair("dense", lambda: multiply(left, right, out=torch.empty_like(exact)), lambda: exact, rounding)


def _routing(case: routing.RoutingCase, draw: _Draw) -> Iterator[Pair]:
    # On a grid, two scores are equal or far apart, so the twins' different rounding cannot change a choice.
    tokens = 67
    rule = case.rule
    logits = (draw.normal(torch.float32, tokens, case.num_experts, scale=16).round() / 16).to(case.dtype)
    padding = draw.integers(4, tokens) == 0 if case.padded else None
    bias = draw.normal(torch.float32, case.num_experts, scale=0.1) if case.biased else None
    inputs = (logits, padding, bias, rule)
    yield _pair("route", routing_triton.route, routing.route, *inputs, rounding=ROUNDING[torch.float32])

    ids = routing.route(*inputs).ids
    dweights, *dlosses = (draw.normal(torch.float32, *shape) for shape in (ids.shape, [case.num_experts], []))
    for used in ((1, 1), (1, 0), (0, 1), (0, 0)) if rule.losses else [(0, 0)]:
        gradients = routing.TopKGradients(dweights, *(d if use else None for d, use in zip(dlosses, used, strict=True)))
        twins = (routing_triton.route_backward, routing.route_backward)
        yield _pair("route backward", *twins, logits, ids, gradients, rule, rounding=ROUNDING[case.dtype])


def _rows(case: permutation.RowsCase, draw: _Draw, gather: bool = True) -> Iterator[Pair]:
    values = draw.normal(case.dtype, 29, case.width)
    slot_to_row = draw.integers(30, 19, case.k).int() - 1
    pair = _pair("gather-sum", permutation_triton.sum_rows, permutation.sum_rows_in_torch, values, slot_to_row)
    yield pair._replace(rounding=ROUNDING[case.dtype])
    if gather:
        yield _pair("gather", permutation_triton.gather_rows, Tensor.__getitem__, values, draw.integers(29, 37).int())


def _fp8(case: fp8.Fp8Case, draw: _Draw) -> Iterator[Pair]:
    tokens = draw.normal(case.dtype, 29, case.width) * (draw.integers(12, 29, case.width) - 10).exp2().to(case.dtype)
    row_to_token = draw.integers(29, 37).int() if case.gathers else None
    yield _pair("quantise", fp8_triton.quantise_rows, fp8.quantise_rows, tokens, row_to_token)
    packed = fp8.quantise_rows(tokens, row_to_token)
    yield _pair("restore", fp8_triton.restore_rows, fp8.restore_rows, packed, case.width, case.dtype)


def _owners(case: owners.OwnersCase, draw: _Draw) -> Iterator[Pair]:
    placement = case.placement
    ids = draw.integers(placement.num_experts + 1, 300, case.k) - 1
    routes = owners.join_routes(ids, draw.normal(torch.float32, *ids.shape))
    yield _pair("count by owner", owners_triton.count_by_owner, owners.count_by_owner, ids, placement)
    yield Pair(
        "distinct owners",
        lambda: owners_triton.distinct_owners(ids, placement),
        lambda: owners.distinct_owners(ids, placement).sort(dim=1, descending=True).values,
    )
    yield _pair("split routes", owners_triton.split_routes, owners.split_routes, routes, placement)


def _totals(case: routing.TotalsCase, draw: _Draw) -> Pair:
    before = [draw.integers(2**40, case.num_experts + 2), draw.normal(torch.float64, max(case.num_losses, 1))]
    before += [draw.integers(2**40, case.num_experts)] * case.has_load
    counts = draw.integers(100, case.num_experts)
    num_tokens = counts.sum() if case.padded else 67
    losses = [draw.normal(torch.float32) for _ in range(case.num_losses)]

    def after(add: Callable[..., None]) -> list[Tensor]:
        sums = [each.clone() for each in before]
        add(*sums[:2], sums[2] if case.has_load else None, counts, num_tokens, case.k, losses)
        return sums

    return Pair("totals", lambda: after(routing_triton.add_to_totals), lambda: after(routing.add_to_totals))


def _default_tiling(case: ExpertsCase, device: torch.device) -> tiles.Tiling:
    if case.hidden % 16 or case.width % 16 or not case.aligned:
        return tiles.UNALIGNED
    return tiles.default_tiling(tiles.architecture(device), case.dtype, max(_GROUP_SIZES))


def _call(case: ExpertsCase, draw: _Draw) -> Call:
    used = sum(_GROUP_SIZES)
    experts = len(_GROUP_SIZES)
    tokens = used // case.k + 2
    z_width = case.width * (1 + case.activation.gated)
    ids = [expert for expert, size in enumerate(_GROUP_SIZES) for _ in range(size)] + [-1] * (tokens * case.k - used)
    shuffled = torch.tensor(ids, device=draw.device)[draw.integers(2**31, len(ids)).argsort()]

    def parameter(*shape: int, transposed: bool = False) -> PerExpert:
        values = draw.normal(case.dtype, experts, *shape, scale=shape[-1] ** -0.5 if len(shape) == 2 else 1)
        values = values.to(case.parameter_dtype or case.dtype)
        values = values.mT.contiguous().mT if transposed else values
        if not case.aligned:  # each expert starts one element later than the last one ends
            spaced = values.new_empty(experts, values[0].numel() + 1)
            values = spaced.as_strided(values.shape, (spaced.stride(0), *values.stride()[1:])).copy_(values)
        return list(values) if case.per_expert else values

    parameters = ExpertWeights(
        parameter(z_width, case.hidden, transposed=case.transposed[0]),
        parameter(case.hidden, case.width, transposed=case.transposed[1]),
        parameter(z_width) if case.biases[0] else None,
        parameter(case.hidden) if case.biases[1] else None,
    )
    x = draw.normal(case.dtype, tokens, case.hidden)
    weights = draw.normal(torch.float32, tokens, case.k)
    order = permutation.sort_in_torch(shuffled.view(tokens, case.k), experts, used)
    return Call(x, weights, parameters, order, case.activation)


def _forward(case: ExpertsCase, call: Call, plan: Plan, draw: _Draw) -> Iterator[Pair]:
    scaled = draw.normal(case.dtype, sum(_GROUP_SIZES), case.width)
    weight1, weight2, _, bias2 = call.experts
    more_z = draw.normal(case.dtype, len(scaled), len(weight1[0])) if case.rank else None
    yield _pair("up", up, up_in_torch, call, plan, case.keep_z, more_z)
    yield _pair("down", project, project_in_torch, scaled, weight2, False, bias2, call.weights, plan)
    if case.rank:
        yield _adapter(case, call, draw)


def _adapter(case: ExpertsCase, call: Call, draw: _Draw) -> Pair:
    """Its forward and backward pass."""
    experts = len(_GROUP_SIZES)
    a = draw.normal(case.dtype, experts, case.rank, case.hidden, scale=case.hidden**-0.5)
    b = draw.normal(case.dtype, experts, case.width, case.rank, scale=case.rank**-0.5)
    x, grad = (draw.normal(case.dtype, sum(_GROUP_SIZES), width) for width in (case.hidden, case.width))

    def run(gemms: Gemms) -> tuple[Tensor, ...]:
        adapter = Adapter(a, b)
        gradients = Adapter(torch.empty_like(a), torch.empty_like(b))
        narrow, dx = adapter.pull_back(gemms, grad)
        adapter.write_gradients(gemms, gradients, x, grad, narrow)
        return adapter.term(gemms, x), dx, *gradients

    twins = narrow_gemms(call, project_in_torch, weight_gradient_in_torch)
    return Pair("adapter", lambda: run(narrow_gemms(call)), lambda: run(twins))


def _backward(case: ExpertsCase, call: Call, plan: Plan, draw: _Draw) -> Iterator[Pair]:
    weight1, weight2, _, _ = call.experts
    row_to_slot = plan.permutation.row_to_slot
    z, scaled = (draw.normal(case.dtype, len(row_to_slot), width) for width in (len(weight1[0]), case.width))
    dy = Rows(draw.normal(case.dtype, *call.x.shape), row_to_slot)
    more_g = draw.normal(case.dtype, *scaled.shape) if case.rank else None
    yield _pair("down backward", down_backward, down_backward_in_torch, call, z, dy.tensor, plan, case.needs_g, more_g)
    yield _pair("dX", project, project_in_torch, z, weight1, True, None, call.weights, plan)

    def gradient(function: Callable[..., None], start: Tensor, left: Rows, right: Rows) -> Tensor:
        out = start.clone()
        function(list(out) if case.main_grad and case.per_expert else out, left, right, plan, bool(case.main_grad))
        return out

    twins = (partial(gradient, weight_gradient), partial(gradient, weight_gradient_in_torch))
    for name, weight, *sides in (
        ("dW1", weight1, Rows(z), Rows(call.x, row_to_slot)),
        ("dW2", weight2, dy, Rows(scaled)),
    ):
        start = draw.normal(case.main_grad or weight[0].dtype, len(weight), *weight[0].shape, scale=10)
        yield _pair(name, *twins, start, *sides)
    if case.biases[0]:
        yield _pair("db1", bias_gradient, bias_gradient_in_torch, Rows(z), None, plan)
    if case.biases[1]:
        yield _pair("db2", bias_gradient, bias_gradient_in_torch, dy, call.weights, plan)
