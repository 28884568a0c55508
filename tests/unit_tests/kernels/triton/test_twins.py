"""Each kernel against its twin: on the GPU if there is one, and otherwise in the strict interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moekit.kernels import permutation, routing
from moekit.kernels.activations import Activation
from moekit.kernels.cases import ExpertsCase, RoutingCase, RowsCase, SortingCase
from moekit.kernels.comparison import Mismatch, compare
from moekit.kernels.routing import TopKRule
from moekit.kernels.triton import plan, route, sort, tiles
from moekit.kernels.triton.checks import check
from tests.ranks import device
from tests.tensors import poisoned_memory, randn, tensor

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHAPES = [
    ExpertsCase(BF16, 144, 80),
    ExpertsCase(FP16, 48, 32, 3, Activation("gelu", True), (True, True), per_expert=True, main_grad=FP32),
    ExpertsCase(FP32, 32, 24, 2, Activation("quick_gelu", True, clamp=0.75, offset=1.0)),
    ExpertsCase(BF16, 32, 16, aligned=False, per_expert=True),
    ExpertsCase(FP16, 32, 16, parameter_dtype=FP32),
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
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case).__name__)
def test_kernels_match_their_twins(case):
    with poisoned_memory():
        check(case, device())


@pytest.mark.parametrize("architecture", [89, 90, 100])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.slow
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
        order = sort.sort_slots(ids, groups, used)
    compare("sort", order, permutation.sort_slots(ids, groups, used))
    tiling = tiles.choose_tiling(randn(1, 1), 1)
    compare("plan", plan.plan_tiles(order, tiling).table, plan.plan_tiles_in_torch(order, tiling).table)


@pytest.mark.parametrize(
    "rule",
    [TopKRule(2), TopKRule(2, pre_softmax=True), TopKRule(2, num_groups=2, kept_groups=1, experts_per_group_score=2)],
    ids=str,
)
def test_ties_and_non_finite_logits_give_the_twins_ids(rule):
    inf, nan = torch.inf, torch.nan
    logits = tensor([[1, 1, 1, 1], [0, 2, 2, 2], [0, -inf, -inf, -inf], [-inf] * 4, [0, 1, nan, 2], [nan] * 4])
    actual, expected = route.route(logits, None, None, rule), routing.route(logits, None, None, rule)
    assert actual.ids.tolist() == expected.ids.tolist()
    torch.testing.assert_close(actual.weights, expected.weights, equal_nan=True)
