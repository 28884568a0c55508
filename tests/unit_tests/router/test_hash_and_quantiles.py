"""Hash layers and quantile balancing in the core. megatron/test_models.py compares them with stock's."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moekit
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn, tensor

HASH = {"moe_num_hash_layers": 1, "hash_moe_vocab_size": 5}
MICRO = {"moe_router_load_balancing_type": "quantile_balancing", "moe_router_score_function": "sigmoid"}
GLOBAL = MICRO | {"moe_router_quantile_balancing_estimation_scope": "global_batch"}
COMPILED = pytest.param("compiled", marks=pytest.mark.slow)
each_scope = pytest.mark.parametrize("fields", [MICRO, GLOBAL], ids=["micro-batch", "global batch"])


def make_router(experts=4, layer_number=1, **fields):
    """Its logits are its input."""
    router = moekit.Router(moekit.MoEConfig(hidden_size=experts, num_moe_experts=experts, **fields))
    router.weight.data.copy_(torch.eye(experts))
    if layer_number:
        router.set_layer_number(layer_number)
    return router.to(device())


def state_of(router):
    return {name: value.clone() for name, value in router.named_buffers()}


def test_a_hash_layer_takes_its_experts_from_the_table_and_its_weights_from_the_scores():
    router = make_router(**HASH, moe_aux_loss_coeff=1.0)
    assert router.tid2eid.tolist() == [[0, 1], [1, 2], [2, 3], [3, 0], [0, 1]]
    router.tid2eid[4] = tensor([3, 1])
    x = tensor([[1.0, 2, 3, 4]] * 3).log().requires_grad_()
    ids, weights = router.route(x, tensor([False, False, True]), input_ids=tensor([2, 4, -100]))
    assert ids.tolist() == [[2, 3], [3, 1], [-1, -1]]
    assert_near(weights, [[3 / 7, 4 / 7], [4 / 6, 2 / 6], [0, 0]])
    (weights * 0).sum().backward()
    assert not x.grad.any()  # no balance loss
    assert make_router(layer_number=2, **HASH).tid2eid is None


@pytest.mark.parametrize(
    ("layer_number", "input_ids", "message"),
    [
        (None, [0, 1], "each layer must know its place"),
        (1, None, "Pass it input_ids"),
        (1, [0], r"must be integers \[2\]"),
        (1, [0.0, 1.0], "must be integers"),
        (1, [-1, 5], "below hash_moe_vocab_size=5, but are from -1 to 5"),
    ],
)
def test_a_hash_layer_says_what_it_lacks(layer_number, input_ids, message):
    router = make_router(layer_number=layer_number, **HASH).cpu()
    with pytest.raises(ValueError, match=message):
        router.route(torch.zeros(2, 4), input_ids=input_ids and torch.tensor(input_ids))


def test_a_worked_step_of_micro_batch_quantiles():
    router = make_router(2, moe_router_topk=1, **MICRO)
    x = tensor([[3, 0], [2, 0], [1, 0], [0.5, 0]])
    assert router.route(x).expert_ids.flatten().tolist() == [0, 0, 0, 0]
    moekit.update_expert_bias(router)
    assert router.qb_beta.tolist() == [0.5, -0.5]
    ids, weights = router.route(x + tensor([-0.1, 0]))
    assert ids.flatten().tolist() == [0, 0, 1, 1]
    assert_near(weights[2:], [[0.5], [0.5]])  # the sigmoid of 0, whatever the bias


@each_scope
def test_a_few_steps_even_out_a_skewed_load(fields):
    router = make_router(8, **fields)
    x = randn(400, 8) + torch.linspace(-1.5, 1.5, 8, device=device())
    loads = []
    for _ in range(8):
        router.route(x)
        moekit.update_expert_bias(router)
        loads.append(moekit.collect_stats(router)[0].max_expert_load)
    assert loads[0] > 2.5
    assert loads[-1] < 1.1


@each_scope
@pytest.mark.parametrize("way", ["padding", "nan", "reentrant", "not reentrant", "no_grad", "bfloat16", COMPILED])
def test_each_real_token_that_trains_counts_once(fields, way):
    router, plain = make_router(**fields), make_router(**fields)
    x, other = randn(10, 4, grad=True), randn(6, 4)
    for each in (router, plain):
        each.route(other)
    plain.route(x)
    if way == "padding":
        router.route(torch.cat([x, other]), torch.arange(16, device=device()) >= 10)
        router.route(other, torch.ones_like(other[:, 0], dtype=torch.bool))
    elif way == "nan":
        router.route(torch.cat([x, other * torch.nan]))
    elif way.endswith("reentrant"):
        checkpoint(lambda x: router(x)[0].square(), x, use_reentrant=way == "reentrant").sum().backward()
    elif way == "compiled":
        torch.compile(router, backend="aot_eager", fullgraph=True)(x)[0].sum().backward()
    else:
        router.route(x)
        with torch.no_grad():
            router.route(other * 3)
        router.eval().route(other * 3)
    moekit.update_expert_bias(router)
    moekit.update_expert_bias(plain)
    if way == "bfloat16":
        router.bfloat16()
    assert_near(state_of(router), state_of(plain))


@each_scope
def test_a_frozen_bias_and_one_that_has_seen_nothing_stay(fields):
    router = make_router(**fields)
    router.route(randn(10, 4))
    moekit.update_expert_bias(router)
    before = state_of(router)
    moekit.update_expert_bias(router)
    router.frozen_expert_bias = True
    router.route(randn(10, 4))
    moekit.update_expert_bias(router)
    assert_near(state_of(router), before)


def _on_ranks(fields):
    torch.manual_seed(0)
    router = make_router(**fields)
    alone = copy.deepcopy(router)
    x = randn(2, 10, 4)
    router.route(x[dist.get_rank()])
    for part in x:
        alone.route(part)
    moekit.update_expert_bias(router)
    moekit.update_expert_bias(alone)
    assert_near(state_of(router), state_of(alone))


@each_scope
def test_ranks_pool_what_they_have_seen(fields):
    run_on(2, _on_ranks, fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"moe_num_hash_layers": 1}, "hash_moe_vocab_size=None must be"),
        (MICRO | {"moe_aux_loss_coeff": 0.1}, "Quantile balancing does not support moe_aux_loss_coeff=0.1"),
        (MICRO | {"moe_router_topk": 4}, "needs more experts than moe_router_topk=4"),
        (MICRO | {"moe_router_quantile_balancing_ema": 2}, "ema=2 must be a number from 0 to 1"),
        (MICRO | {"moe_router_quantile_balancing_estimation_scope": "step"}, "scope='step' is not known"),
        (GLOBAL | {"moe_router_score_function": "softmax"}, "does not support moe_router_score_function='softmax'"),
        (GLOBAL | {"moe_router_qb_num_bins": 1}, "moe_router_qb_num_bins=1 must be"),
    ],
)
def test_bad_options_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        make_router(**fields)
