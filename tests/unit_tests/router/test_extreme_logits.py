"""Logits whose scores or exponentials do not fit in fp32, on each back end."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import moekit
from moekit.kernels.route.routing import TopKRule, choose_top_k
from tests.ranks import device
from tests.tensors import assert_near, randn, tensor
from tests.unit_tests.router.test_options import loss_and_gradient

INF = math.inf
each_backend = pytest.mark.parametrize("backend", ["cpu", "triton"])
SCORES = {"softmax": torch.exp, "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda x: F.softplus(x).sqrt()}


class GivenLogits(moekit.Router):
    def logits(self, tokens, padding=None):
        return tokens


def router_of(backend, **fields):
    return GivenLogits(moekit.MoEConfig(hidden_size=4, num_moe_experts=4, backend=backend, **fields), device=device())


@each_backend
@pytest.mark.parametrize("balancing", moekit.config.BALANCE_LOSSES)
@pytest.mark.parametrize("level", [-60, -200])
@pytest.mark.parametrize(("score", "power"), [("sigmoid", 1), ("sqrtsoftplus", 2)])
def test_scores_near_zero_keep_their_ratios(score, power, level, balancing, backend):
    """The scores are as 1 : 4 : 2 : 3, so f is (0, 1/2, 0, 1/2) and the loss is 4 · 0.35."""
    fields = {"moe_router_score_function": score, "moe_router_load_balancing_type": balancing}
    router = router_of(backend, moe_aux_loss_coeff=1, **fields)
    x = power * tensor([[1.0, 4, 2, 3]] * 2).log() + level
    ids, weights = router.route(x)
    assert ids.tolist() == [[1, 3]] * 2
    assert_near(weights, [[4 / 7, 3 / 7]] * 2)
    assert_near(router.route(x, expert_ids=tensor([[0, 3], [2, -1]])).weights, [[0.25, 0.75], [1, 0]])
    loss, gradient = loss_and_gradient(router, x)
    assert_near(loss, 1.4)
    assert_near(power * gradient.sum(0), [-0.14, 0.24, -0.28, 0.18])


@each_backend
@pytest.mark.parametrize("create_graph", [False, True])
@settings(max_examples=10)
@given(score=st.sampled_from(list(SCORES)), pre_softmax=st.booleans(), seed=st.integers(0, 1000))
def test_logits_at_any_level_against_the_definition_in_float64(score, pre_softmax, seed, create_graph, backend):
    torch.manual_seed(seed)
    levels = tensor([-600.0, -104, -88, -60, -46, -31, -29, -17, 0, 17, 90, 600])[:, None]
    logits = (levels + 2 * randn(len(levels), 7)).requires_grad_()
    rule = TopKRule(3, pre_softmax, score=score)
    actual = choose_top_k(logits, None, None, backend, rule)

    wide = logits.double()
    ids = wide.topk(3).indices
    probs = SCORES[score](wide) / SCORES[score](wide).sum(1, keepdim=True)
    weights = probs.gather(1, ids)
    weights = weights / weights.sum(1, keepdim=True) if rule.normalises else weights
    assert actual.ids.tolist() == ids.tolist()
    square_sum = wide.logsumexp(1).square().sum()
    for pair in ((actual.weights, weights), (actual.prob_sums, probs.sum(0)), (actual.square_sum, square_sum)):
        assert_near(*pair)
        grad = randn(*pair[0].shape) if pair[0].ndim else tensor(1.0)
        options = {"retain_graph": True, "create_graph": create_graph}
        assert_near(*(torch.autograd.grad(each, logits, grad.to(each), **options)[0] for each in pair))


@each_backend
@pytest.mark.parametrize("fields", [{}, {"moe_router_pre_softmax": True}], ids=str)
def test_infinite_logits_share_all_the_weight(fields, backend):
    router = router_of(backend, moe_aux_loss_coeff=1, **fields)
    x = tensor([[0, 1, INF, 0], [INF, 5, 0, INF]])
    ids, weights = router.route(x)
    assert ids.tolist() == [[2, 1], [0, 3]]
    assert_near(weights, [[1, 0], [0.5, 0.5]])
    (stats,) = moekit.collect_stats(router)
    assert (stats.aux_loss, stats.z_loss) == (1, INF)
    assert_near(router.route(x, expert_ids=tensor([[0, 2], [3, 1]])).weights, [[0, 1], [0.5 if fields else 1, 0]])
    assert_near(loss_and_gradient(router, x)[1], torch.zeros(2, 4))


@each_backend
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("row", [[INF, 0, 0, 0], [INF, -INF, INF, 0], [-INF] * 4], ids=str)
def test_an_infinite_z_loss_is_not_nan_and_reaches_no_other_token(row, score, backend):
    router = router_of(backend, moe_z_loss_coeff=1, moe_router_score_function=score)
    x = tensor([row, [0.0] * 4])
    assert_near(router.route(x).weights.sum(1), [1, 1])
    assert math.isfinite(moekit.collect_stats(router)[0].aux_loss)
    loss, gradient = loss_and_gradient(router, x)
    assert loss == INF
    assert not gradient[0, 0].isfinite()  # which is what a loss scaler looks for
    assert_near(gradient[1], [math.log(4) / 4] * 4)


@each_backend
@pytest.mark.parametrize("score", SCORES)
def test_a_nan_is_not_hidden(score, backend):
    router = router_of(backend, moe_router_score_function=score)
    weights = router.route(tensor([[-90, math.nan, -99, -INF], [0.0] * 4])).weights
    assert weights.isnan().tolist() == [[True, True], [False, False]]
    assert math.isnan(moekit.collect_stats(router)[0].z_loss)
