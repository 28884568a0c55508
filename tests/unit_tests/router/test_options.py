"""The router's further options, on values that are worked out on paper."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moekit
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn, tensor
from tests.unit_tests.moe.test_layer import make_layer, run
from tests.unit_tests.router.test_router import A, B, identity_router, top_1

SIGMOID_BIAS = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def loss_and_gradient(router, x, **options):
    """The loss that the router attaches, and its gradient."""
    balancer = router.router_parts.balancer
    attached = []
    attach = balancer.attach
    balancer.attach = lambda carrier, loss: attached.append(loss.item()) or attach(carrier, loss)
    x = x.requires_grad_()
    router.route(x, **options).weights.sum().mul(0).backward()
    del balancer.attach
    return sum(attached), x.grad


def test_the_bias_sways_the_choice_and_not_the_weights():
    router = identity_router(3, **SIGMOID_BIAS)
    router.expert_bias[2] = 1
    ids, weights = router.route(tensor([[math.log(3), 0, -math.log(3)]]))
    assert ids.tolist() == [[2, 0]]
    assert_near(weights, [[0.25, 0.75]])


def test_the_bias_stays_in_fp32_through_a_cast():
    router = identity_router(3, **SIGMOID_BIAS)
    router.expert_bias.fill_(1.001)
    assert torch.equal(router.bfloat16().expert_bias, tensor([1.001] * 3))


def _bias_after_a_step():
    router = identity_router(3, moe_router_topk=1, moe_router_bias_update_rate=0.5, **SIGMOID_BIAS)
    x = torch.eye(3, device=device())[[[0, 0, 2], [0, 1, 2]][dist.get_rank()]].requires_grad_()
    checkpoint(lambda x: router.route(x).weights, x, use_reentrant=bool(dist.get_rank())).sum().backward()
    with torch.no_grad():
        router.route(x[:1])
    load = router.local_tokens_per_expert.tolist()
    for _ in range(2):
        moekit.update_expert_bias(router)
    return load, router.expert_bias.tolist()


def test_the_bias_follows_the_load_of_all_ranks_trained_passes():
    assert run_on(2, _bias_after_a_step) == [([2, 0, 1], [-0.5, 0.5, 0]), ([1, 1, 1], [-0.5, 0.5, 0])]


@pytest.mark.parametrize(("policy", "ids"), [("position", [0, 0, -1, 1]), ("probs", [0, -1, 0, 1])])
def test_drop_policies(policy, ids):
    router = top_1(moe_expert_capacity_factor=1.0, moe_token_drop_policy=policy)
    routing = router.route(tensor([[1.0, 0], [1, 0], [3, 0], [0, 1]]))
    assert routing.expert_ids.flatten().tolist() == ids
    assert torch.equal(routing.weights == 0, routing.expert_ids < 0)
    (stats,) = moekit.collect_stats(router)
    assert (stats.tokens_per_expert.tolist(), stats.dropped) == ([2, 1], 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"moe_expert_capacity_factor": 0.6, "moe_token_drop_policy": "position"},
        {"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0},
        {"moe_router_load_balancing_type": "global_aux_loss"},
        {"moe_router_load_balancing_type": "seq_aux_loss", **SIGMOID_BIAS},
        {"moe_shared_expert_intermediate_size": 5, "moe_shared_expert_gate": True},
        {"moe_router_topk": 1, "moe_router_pre_softmax": True, "moe_apply_probs_on_input": True},
    ],
    ids=str,
)
def test_padding_counts_nowhere(fields):
    x, padding = randn(30, 10), randn(30) > 0
    actual = run(make_layer(**fields), x.masked_fill(padding[:, None], torch.nan), padding_mask=padding)
    assert not actual["y"][padding].any()
    assert_near(actual | {name: actual[name][~padding] for name in ("y", "dx")}, run(make_layer(**fields), x[~padding]))


@pytest.mark.parametrize(
    "fields", [{"moe_expert_capacity_factor": 1.0}, {"moe_router_load_balancing_type": "sinkhorn"}]
)
def test_a_nan_does_not_change_the_other_tokens_routes(fields):
    router, x = top_1(**fields), tensor([A, [2.0, 0], B, [torch.nan] * 2])
    assert router.route(x).expert_ids[:3].tolist() == [[0], [0], [1]] == router.route(x[:3]).expert_ids.tolist()


def by_sequence(**options):
    return top_1(moe_router_load_balancing_type="seq_aux_loss", moe_aux_loss_coeff=1, **options)


def test_packed_documents():
    assert_near(loss_and_gradient(by_sequence(), tensor([A, A, A, B]), cu_seqlens=tensor([0, 3, 4]))[0], 1.5)
    assert_near(loss_and_gradient(by_sequence(), tensor([A, A, A, B]), cu_seqlens=tensor([0, 0, 3]))[0], 1.5)
    assert_near(loss_and_gradient(by_sequence(), tensor([A, A, A, B]))[0], 1.125)


def test_sequences_of_unequal_lengths_weigh_the_same():
    padding = tensor([[False] * 4, [False] + [True] * 3, [True] * 4])
    assert_near(
        loss_and_gradient(by_sequence(), tensor([[A, A, A, B]] * 3), padding_mask=padding)[0], (1.125 + 1.5) / 2
    )


@pytest.mark.parametrize("boundaries", [[1, 4], [0, 3, 2], [0, 5], [0.0, 4.0], [[0, 4]]], ids=str)
def test_bad_boundaries_are_named(boundaries):
    with pytest.raises(ValueError, match="cu_seqlens must be integers that rise from 0"):
        by_sequence().route(tensor([A] * 4), cu_seqlens=torch.tensor(boundaries))


def _split_sequence(fields):
    config = moekit.MoEConfig(
        hidden_size=2, num_moe_experts=2, moe_router_topk=1, moe_router_pre_softmax=True, **fields
    )
    router = moekit.Router(config, sequence_group=dist.group.WORLD, batch_group=dist.group.WORLD, device=device())
    router.weight.data.copy_(torch.eye(2))
    loss, gradient = loss_and_gradient(router, tensor([[A], [A, A, B]][dist.get_rank()]))
    return loss, gradient[0, 0].item()


@pytest.mark.parametrize(
    ("fields", "loss", "gradient"),
    [
        *(
            ({"moe_router_load_balancing_type": kind, "moe_aux_loss_coeff": 1}, 1.125, 0.046875)
            for kind in moekit.config.BALANCE_LOSSES
        ),
        ({"moe_z_loss_coeff": 1}, 1.921812, 2 * math.log(4) * 0.75 / 4),
    ],
    ids=str,
)
def test_a_sequence_split_over_two_ranks(fields, loss, gradient):
    losses, gradients = zip(*run_on(2, _split_sequence, fields), strict=True)
    assert_near(sum(losses), loss)
    assert_near(gradients, [gradient] * 2)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_the_global_loss_counts_each_micro_batch_once(reentrant):
    """Four of a and then four of b: the mean counts are (4, 0) and then (2, 2), which is even."""
    router, gradients = top_1(moe_router_load_balancing_type="global_aux_loss", moe_aux_loss_coeff=1), []
    for step, token in enumerate((A, B, B)):
        if step == 2:
            moekit.update_expert_bias(router)
        x = tensor([token] * 4, requires_grad=True)
        weights = (
            router.route(x)[1]
            if reentrant is None
            else checkpoint(lambda x: router.route(x)[1], x, use_reentrant=reentrant)
        )
        weights.sum().mul(0).backward()
        gradients.append(x.grad[0, 0].item())
    assert_near(gradients, [0.09375, 0, -0.09375])


@pytest.mark.parametrize(
    ("sizes", "loss", "slope"),
    [((60, 6), 13 / 22, 9 / 11), ((6, 60), 31 / 22, -9 / 11), ((0, 6), 1.5, -1), ((6, 0), 0, 0)],
    ids=str,
)
@pytest.mark.parametrize("padded", [False, True])
def test_the_global_loss_after_unequal_micro_batches(sizes, loss, slope, padded):
    """Tokens a and then tokens b. After 60 and 6, f is (10/11, 1/11) and P is (1/4, 3/4). `slope` is f₀ − f₁."""
    router = top_1(moe_router_load_balancing_type="global_aux_loss", moe_aux_loss_coeff=1)
    for token, size in zip((A, B), sizes, strict=True):
        padding = tensor([False] * size + [True] * (64 - size)) if padded else None
        x = tensor([token] * 64)[: 64 if padded else size]
        actual, gradient = loss_and_gradient(router, x, padding_mask=padding)
    assert_near(actual, loss)
    assert_near(gradient[:, 0].sum(), 2 * slope * 3 / 16)


def test_forced_ids_with_a_row_of_padding():
    router, ids = identity_router(4), tensor([[0, 1], [2, 3], [1, 2], [0, 0]])
    routing = router.route(tensor([[1.0, 3, 1, 1]] * 4).log(), tensor([False] * 3 + [True]), expert_ids=ids)
    assert_near(routing.weights, [[0.25, 0.75], [0.5, 0.5], [0.75, 0.25], [0, 0]])
    assert moekit.collect_stats(router)[0].tokens_per_expert.tolist() == [1, 2, 2, 1]
    routing.weights[:, 0].sum().backward()
    assert router.weight.grad.any()


def test_bad_forced_ids_are_named():
    router, x = identity_router(4).cpu(), torch.ones(1, 4)  # on a GPU the check of the range ends the process
    with pytest.raises(ValueError, match=r"must be integers \[1, 2\]"):
        router.route(x, expert_ids=torch.tensor([[0, 1, 2]]))
    with pytest.raises(ValueError, match="but one is 4"):
        router.route(x, expert_ids=torch.tensor([[0, 4]]))


@pytest.mark.parametrize("fields", [{}, {"moe_expert_capacity_factor": 0.7}, SIGMOID_BIAS], ids=str)
def test_record_and_replay(fields):
    layer, x, padding = make_layer(**fields), randn(20, 10), randn(20) > 1
    with moekit.record_routing(layer) as recording:
        expected = run(layer, x, padding_mask=padding)
    with moekit.replay_routing(layer, recording):
        assert_near(run(layer, x, padding_mask=padding), expected)
        other = run(layer, -x, padding_mask=padding)
    assert_near(other, run(layer, -x, padding_mask=padding, expert_ids=recording[""]))
    assert not torch.allclose(other["y"], layer(-x, padding))


def test_jitter_only_in_training_and_forced_balance():
    router, x = top_1(moe_input_jitter_eps=0.5), tensor([[1.0, 0.9]] * 400)
    assert 100 < router.route(x).expert_ids.sum() < 200
    assert router.eval().route(x).expert_ids.sum() == 0
    assert 160 < top_1(moe_router_force_load_balancing=True).route(9 * x - 8).expert_ids.sum() < 240


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_losses_follow_a_grad_scaler_until_their_scale_is_set(compiled):
    router = copy.deepcopy(top_1(moe_aux_loss_coeff=1))
    route = torch.compile(router.route, backend="aot_eager", fullgraph=True) if compiled else router.route
    scaler = torch.amp.GradScaler(device().type, init_scale=1024)

    def gradient(scale):
        loss = route(tensor([A, A, A, B])).weights.sum() * 0
        return torch.autograd.grad(scale(loss), router.weight)[0]

    plain = gradient(torch.clone)
    assert plain.any()
    assert_near(gradient(scaler.scale) / 1024, plain)
    assert_near(gradient(torch.clone), plain)  # the scale lasts for one backward pass
    moekit.set_aux_loss_scale(router, 2)
    assert_near(gradient(scaler.scale), 2 * plain)
