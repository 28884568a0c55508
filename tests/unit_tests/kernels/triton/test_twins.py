"""Each kernel against its twin: on the GPU if there is one, and otherwise in the strict interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime.errors import InterpreterError

from moekit.distributed.placement import ExpertPlacement
from moekit.kernels.checks import check
from moekit.kernels.comparison import Mismatch, compare
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.triton import plan, tiles, weight_gradient
from moekit.kernels.experts.triton.choice import ExpertsCase
from moekit.kernels.experts.triton.weight_gradient import Rows
from moekit.kernels.permute import permutation, permutation_triton
from moekit.kernels.permute.owners import OwnersCase
from moekit.kernels.permute.permutation import RowsCase, SortingCase
from moekit.kernels.permute.tree import TreeCase
from moekit.kernels.route import routing, routing_triton
from moekit.kernels.route.routing import RoutingCase, TopKRule, TotalsCase
from tests.ranks import device
from tests.tensors import assert_near, poisoned_memory, randn, tensor

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHAPES = [
    ExpertsCase(BF16, 144, 80),
    ExpertsCase(FP16, 48, 32, 3, Activation("gelu", True), (True, True), per_expert=True, main_grad=FP32),
    ExpertsCase(FP32, 32, 24, 2, Activation("quick_gelu", True, clamp=0.75, offset=1.0)),
    ExpertsCase(BF16, 32, 16, aligned=False, per_expert=True),
    ExpertsCase(FP16, 32, 16, parameter_dtype=FP32),
    ExpertsCase(BF16, 32, 16, per_expert=True, rank=5),
    ExpertsCase(BF16, 80, 48, per_expert=True, biases=(True, True)),
    ExpertsCase(BF16, 16, 48, 2, Activation("silu", True, None, 0.5, 1.0, 2.0, 8), (True, True)),
    ExpertsCase(FP16, 16, 16, transposed=(True, True)),
    ExpertsCase(FP32, 80, 48, 1, Activation("squared_relu", False), (True, False), transposed=(True, True)),
    ExpertsCase(BF16, 35, 17, 4, Activation("relu", False), (False, True), True, keep_z=False, needs_g=False),
]
CASES = [
    *(shape._replace(backward=backward) for shape in SHAPES for backward in (False, True)),
    RoutingCase(BF16, 8, TopKRule(2)),
    RoutingCase(FP16, 5, TopKRule(5, losses=False), padded=True),
    RoutingCase(
        FP32, 60, TopKRule(6, True, 2.5, True, num_groups=5, kept_groups=2, experts_per_group_score=3), padded=True
    ),
    RoutingCase(BF16, 1024, TopKRule(3, num_groups=8, kept_groups=3)),
    RoutingCase(
        FP32,
        24,
        TopKRule(4, scale=2.5, num_groups=4, kept_groups=2, experts_per_group_score=2, score="sigmoid"),
        True,
        biased=True,
    ),
    RoutingCase(BF16, 7, TopKRule(1, score="sigmoid")),
    RoutingCase(FP32, 12, TopKRule(3, score="sqrtsoftplus"), biased=True),
    SortingCase(torch.int32),
    SortingCase(torch.int64),
    RowsCase(BF16, 600, 3),
    RowsCase(FP32, 1, 1),
    TreeCase(BF16, FP32, 600, 3, 12),
    TreeCase(FP32, FP16, 5, 8, 8),
    OwnersCase(ExpertPlacement(128, 3, 8), 8),
    OwnersCase(ExpertPlacement(15, 2, 3), 7),
    OwnersCase(ExpertPlacement(40, 0, 40), 2),
    OwnersCase(ExpertPlacement(4), 1),
    TotalsCase(300, 8, 2),
    TotalsCase(5, 1, 4, has_load=True, padded=True),
    TotalsCase(1, 1, 0),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case).__name__)
def test_kernels_match_their_twins(case):
    with poisoned_memory():
        check(case, device())


@pytest.mark.parametrize("architecture", [80, 89, 100])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.slow
@pytest.mark.any_version
def test_the_other_architectures_tiles(architecture, backward, monkeypatch):
    if device().type == "cpu":  # a GPU has room only for its own
        monkeypatch.setattr(tiles, "architecture", lambda device: architecture)
    with poisoned_memory():
        check(ExpertsCase(BF16, 272, 144, backward=backward), device())


@pytest.mark.parametrize("wrong", [[1.0, 2.1], [1.0, torch.nan], [1.0], [1, 2]])
def test_a_difference_is_a_mismatch(wrong):
    with pytest.raises(Mismatch):
        compare("kernel", torch.tensor(wrong), torch.tensor([1.0, 2.0]), rounding=0.02)


@settings(max_examples=12)
@given(tokens=st.integers(0, 200), k=st.integers(1, 4), groups=st.integers(1, 140), seed=st.integers(0, 1000))
def test_sort_and_plan(tokens, k, groups, seed):
    torch.manual_seed(seed)
    ids = (torch.rand(tokens, k) ** 4 * (groups + 1)).long().sub(1).to(device())
    used = int((ids >= 0).sum())
    with poisoned_memory():
        order = permutation_triton.sort_slots(ids, groups, used)
    compare("sort", order, permutation.sort_in_torch(ids, groups, used))
    with poisoned_memory():
        planned = plan.plan_tiles(order, tiles.UNALIGNED)
    compare("plan", planned[2:4], plan.plan_tiles_in_torch(order, tiles.UNALIGNED)[2:4])


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assert on a GPU ends its context")
@pytest.mark.parametrize(
    ("ids", "rows", "message"),
    [([0, 4], 2, "id of an expert"), ([-2, 1], 2, "id of an expert"), ([0, 1], 1, "num_routes")],
)
def test_the_sort_refuses_what_it_cannot_place(ids, rows, message):
    with pytest.raises(InterpreterError, match=message):
        permutation_triton.sort_slots(tensor([ids]), 4, rows)


@pytest.mark.parametrize("sizes", [(3, 700, 0, 40), (0, 0, 1, 0), (0, 0, 0, 0)], ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_hot_experts_weight_gradient_is_summed_in_parts(sizes, accumulate, monkeypatch):
    ids = tensor([[expert] for expert, size in enumerate(sizes) for _ in range(size)] + [[-1]] * 300)
    planned = plan.plan_tiles(permutation.sort_in_torch(ids, 4, len(ids)), tiles.UNALIGNED)
    left, right, before = randn(len(ids), 9), randn(len(ids), 20), randn(4, 9, 20)
    launches = []
    launch = weight_gradient.launch
    monkeypatch.setattr(weight_gradient, "launch", lambda *given, **named: launches.append(launch(*given, **named)))
    outs = [before.clone() for _ in range(2)]
    with poisoned_memory():
        for out in outs:
            weight_gradient.weight_gradient(out, Rows(left), Rows(right), planned, accumulate)
    assert len(launches) == 2 * 2
    assert torch.equal(*outs)
    own = (ids == torch.arange(4, device=device())).double()
    assert_near(outs[0], torch.einsum("re,ri,rj->eij", own, left.double(), right.double()) + accumulate * before)


def test_the_busiest_experts_weight_gradients_start_first():
    ids = tensor([[3, 1], [3, 4], [3, 4], [1, 3]])
    assert plan.plan_tiles(permutation_triton.sort_slots(ids, 5, 8), tiles.UNALIGNED).busiest_first.tolist() == [
        3,
        1,
        4,
        0,
        2,
    ]


@pytest.mark.parametrize(
    "rule",
    [TopKRule(2), TopKRule(2, pre_softmax=True), TopKRule(2, num_groups=2, kept_groups=1, experts_per_group_score=2)],
    ids=str,
)
def test_ties_and_non_finite_logits_give_the_twins_ids(rule):
    inf, nan = torch.inf, torch.nan
    logits = tensor([[1, 1, 1, 1], [0, 2, 2, 2], [0, -inf, -inf, -inf], [-inf] * 4, [0, 1, nan, 2], [nan] * 4])
    actual, expected = routing_triton.route(logits, None, None, rule), routing.route(logits, None, None, rule)
    assert actual.ids.tolist() == expected.ids.tolist()
    torch.testing.assert_close(actual.weights, expected.weights, equal_nan=True)
