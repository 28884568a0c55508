import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import moekit
from tests.ranks import device
from tests.tensors import assert_near, randn, tensor

# With two experts, token a has probabilities (3/4, 1/4) and b is its mirror.
A, B = [math.log(3), 0.0], [0.0, math.log(3)]


@pytest.fixture(autouse=True, params=["cpu", "triton"])
def _each_backend(request, monkeypatch):
    monkeypatch.setattr(moekit, "MoEConfig", partial(moekit.MoEConfig, backend=request.param))


def identity_router(experts, ep_size=1, **fields):
    """A router whose input is its logits."""
    config = moekit.MoEConfig(hidden_size=experts, num_moe_experts=experts, **fields)
    router = moekit.Router(config, ep_size=ep_size, device=device())
    router.weight.data.copy_(torch.eye(experts))
    return router


def top_1(**fields):
    return identity_router(2, moe_router_topk=1, moe_router_pre_softmax=True, **fields)


def test_softmax_after_and_before_selection_on_a_live_config():
    router = identity_router(4)
    x = tensor([[1.0, 4.0, 2.0, 3.0]]).log()
    ids, weights = router.route(x)
    assert ids.tolist() == [[1, 3]]
    assert_near(weights, [[4 / 7, 3 / 7]])

    router.config.moe_router_pre_softmax, router.config.moe_router_topk_scaling_factor = True, 2.5
    probs, routing_map = router(x)
    assert routing_map.tolist() == [[False, True, False, True]]
    assert_near(probs, [[0, 1.0, 0, 0.75]])


def test_equal_scores_go_to_the_lower_id():
    assert identity_router(64, moe_router_topk=3).route(tensor([[0.0] * 64])).expert_ids.tolist() == [[0, 1, 2]]
    limited = identity_router(8, moe_router_topk=3, moe_router_num_groups=4, moe_router_group_topk=2)
    assert limited.route(tensor([[0.0, 1, 0, 0, 0, 0, 2, 1]])).expert_ids.tolist() == [[6, 1, 7]]


def test_ties_among_many_tokens():
    x = randn(100, 48).mul(4).round()
    expected = [sorted(range(48), key=lambda expert: -row[expert])[:3] for row in x.tolist()]
    assert identity_router(48, moe_router_topk=3).route(x).expert_ids.tolist() == expected


def test_negative_logits_do_not_escape_the_limit():
    router = identity_router(4, ep_size=2, moe_router_topk_limited_devices=1)
    assert router.route(tensor([[-1.0, -2, -3, -4]])).expert_ids.tolist() == [[0, 1]]


def test_underflowed_scores_do_not_escape_the_limit():
    router = identity_router(4, ep_size=2, moe_router_topk_limited_devices=1, moe_router_pre_softmax=True)
    assert router.route(tensor([[0.0, 0, -500, 500]])).expert_ids.tolist() == [[3, 2]]


@pytest.mark.parametrize(
    ("group_score", "ids"), [(None, [0, 1, 2]), ("max", [0, 1, 2]), ("top2_sum", [3, 4, 5]), ("topk_sum", [6, 7, 8])]
)
def test_ways_to_score_a_device(group_score, ids):
    router = identity_router(9, 3, moe_router_topk=3, moe_router_topk_limited_devices=1, group_score=group_score)
    assert router.route(tensor([[9.0, 0, 0, 6, 6, 0, 5, 5, 5]])).expert_ids.tolist() == [ids]


@given(st.integers(2, 6), st.integers(1, 5), st.booleans(), st.data())
def test_group_limit_matches_plain_python(groups, size, by_device, data):
    keep = data.draw(st.integers(1, groups))
    k = data.draw(st.integers(1, keep * size))
    limit = {"moe_router_num_groups": groups, "moe_router_group_topk": keep}
    limit = {"moe_router_topk_limited_devices": keep} if by_device else limit
    router = identity_router(groups * size, groups, moe_router_topk=k, moe_router_pre_softmax=True, **limit)
    x = randn(20, groups * size)
    few = 1 if by_device else max(k // keep, 1)
    for ids, scores in zip(router.route(x).expert_ids.tolist(), x.softmax(1).tolist(), strict=True):
        merit = [sum(sorted(scores[g * size : (g + 1) * size])[-few:]) for g in range(groups)]
        allowed = sorted(range(groups), key=lambda g: -merit[g])[:keep]
        assert ids == sorted((e for e in range(len(scores)) if e // size in allowed), key=lambda e: -scores[e])[:k]


@pytest.mark.parametrize(("coefficient", "gradient"), [(1, 0.046875), (0.01, 0.00046875)])
def test_balance_loss_reaches_the_logits_when_the_main_loss_is_zero(coefficient, gradient):
    router, x = top_1(moe_aux_loss_coeff=coefficient), tensor([A, A, A, B], requires_grad=True)
    (router.route(x).weights.sum() * 0).backward()
    assert_near(x.grad, [[gradient, -gradient]] * 4)
    (stats,) = moekit.collect_stats(router)
    assert (stats.tokens_per_expert.tolist(), stats.dropped) == ([3, 1], 0)
    assert (stats.aux_loss, stats.z_loss) == pytest.approx((1.125, 1.921812))


def test_z_loss_gradient():
    router, x = top_1(moe_z_loss_coeff=0.5), tensor([A, B], requires_grad=True)
    (router.route(x).weights.sum() * 0).backward()
    assert_near(x.grad, 0.5 * math.log(4) * tensor([[0.75, 0.25], [0.25, 0.75]]))


def test_balancing_type_none_has_no_balance_gradient():
    router = top_1(moe_aux_loss_coeff=1, moe_router_load_balancing_type="none")
    (router.route(tensor([A, A, A, B])).weights.sum() * 0).backward()
    assert not router.weight.grad.any()


@pytest.mark.parametrize("as_tensor", [False, True])
def test_accumulation(as_tensor):
    router, x = top_1(moe_aux_loss_coeff=1), tensor([A, A, A, B], requires_grad=True)
    moekit.set_aux_loss_scale(router, tensor([0.25]) if as_tensor else 0.25)
    for _ in range(4):
        (router.route(x).weights.sum() * 0).backward()
    assert_near(x.grad[:, 0], [0.046875] * 4)
    (stats,) = moekit.collect_stats(router)
    assert (stats.tokens_per_expert.tolist(), stats.aux_loss) == ([12, 4], pytest.approx(1.125))
    (stats,) = moekit.collect_stats(router)
    assert (stats.tokens_per_expert.tolist(), stats.aux_loss) == ([0, 0], None)


def test_layers_are_not_pooled():
    model = torch.nn.ModuleDict({name: torch.nn.ModuleDict({"router": top_1()}) for name in ("first", "second")})
    model.first.router(tensor([A] * 4))
    model.second.router(tensor([B] * 4))
    records = [(each.name, each.aux_loss) for each in moekit.collect_stats(model)]
    assert records == [("first", pytest.approx(1.5)), ("second", pytest.approx(1.5))]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_counts_once(reentrant):
    router, x = top_1(moe_aux_loss_coeff=1), tensor([A, A, A, B], requires_grad=True)
    checkpoint(lambda x: router.route(x).weights.square(), x, use_reentrant=reentrant).sum().mul(0).backward()
    assert_near(x.grad[:, 0], [0.046875] * 4)
    assert moekit.collect_stats(router)[0].tokens_per_expert.tolist() == [3, 1]


def test_evaluation_counts_tokens_and_has_no_losses():
    router = top_1(moe_aux_loss_coeff=1).eval()
    (router.route(tensor([A, A, A, B])).weights.sum() * 0).backward()
    (stats,) = moekit.collect_stats(router)
    assert (stats.tokens_per_expert.tolist(), stats.aux_loss) == ([3, 1], None)
    assert not router.weight.grad.any()


def test_padding_counts_nowhere_even_if_it_is_nan():
    router = top_1(moe_aux_loss_coeff=1)
    x = tensor([A, [torch.nan] * 2, A, A, B], requires_grad=True)
    probs, routing_map = router(x, tensor([False, True, False, False, False]))
    (probs.sum() * 0).backward()
    assert (probs[1].tolist(), routing_map[1].tolist()) == ([0, 0], [False, False])
    assert_near(x.grad[:, 0], [0.046875, 0, 0.046875, 0.046875, 0.046875])
    assert router.weight.grad.isfinite().all()
    (stats,) = moekit.collect_stats(router)
    assert (stats.tokens_per_expert.tolist(), stats.dropped) == ([3, 1], 0)
    assert (stats.aux_loss, stats.z_loss) == pytest.approx((1.125, 1.921812))


@pytest.mark.parametrize(("router_dtype", "winner"), [(None, 0), ("fp32", 1), ("fp64", 1)])
def test_router_dtype_decides_a_near_tie(router_dtype, winner):
    router = top_1(moe_router_dtype=router_dtype).bfloat16()
    router.weight.data.copy_(tensor([[1, 0], [1, 2**-10]]))  # logits 1 and 1.001, which bf16 cannot tell apart
    with torch.autocast(device().type, torch.bfloat16):
        probs, routing_map = router(tensor([[1, 1]], dtype=torch.bfloat16))
    assert routing_map[0, winner]
    assert probs.dtype == {None: torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}[router_dtype]


def test_bias_sways_the_choice_and_learns():
    router = top_1(router_bias=True)
    router.bias.data.copy_(tensor([0, math.log(9)]))
    ids, weights = router.route(tensor([A]))
    weights.sum().backward()
    assert ids.tolist() == [[1]]
    assert_near(router.bias.grad, [-3 / 16, 3 / 16])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("moe_router_pre_softmax", False),
        ("moe_router_load_balancing_type", "fair"),
        ("moe_input_jitter_eps", -1),
        ("activation_func_clamp_value", -1),
        ("moe_latent_size", 4),  # which is fixed once the router is built
    ],
)
def test_a_live_change_is_checked_too(field, value):
    router = top_1()
    router(tensor([A]))
    setattr(router.config, field, value)
    with pytest.raises(ValueError, match=field):
        router(tensor([A]))


def test_a_list_that_is_changed_in_place_counts_as_a_live_change():
    router = top_1(moe_router_load_balancing_type=["aux_loss"], moe_aux_loss_coeff=[0.0])
    gradients = []
    for coefficient in (0.0, 1.0, 2.0):
        router.config.moe_aux_loss_coeff[0] = coefficient
        weights = router.route(tensor([A])).weights
        gradients += torch.autograd.grad(weights, router.weight, torch.zeros_like(weights))
    assert not gradients[0].any()
    assert gradients[1].any()
    assert_near(gradients[2], 2 * gradients[1])
