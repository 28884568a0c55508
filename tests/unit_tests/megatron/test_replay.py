"""Replay under Megatron's own checkpointing."""

import pytest
from megatron.core import tensor_parallel

import moekit
from moekit.megatron import swap_moe
from tests.megatron_setup import build_layer, make_config, start, stock_spec
from tests.ranks import run_on
from tests.tensors import assert_near, gradients, randn
from tests.unit_tests.moe.test_layer import make_layer
from tests.unit_tests.router.test_replay import batches_in_flight, replaying


def _around_the_core_layer(backward):
    start(1)
    assert_near(*batches_in_flight(make_layer(), lambda run, x: tensor_parallel.checkpoint(run, False, x), backward))


@pytest.mark.parametrize("backward", ["together, in another context", "apart"])
def test_a_recompute_takes_its_own_routes(backward):
    run_on(2, _around_the_core_layer, backward)


def _the_layers_own_recompute():
    start(2)
    configs = make_config(2), make_config(2, recompute_granularity="selective", recompute_modules=["moe"])
    plain, recomputing = (build_layer(swap_moe(stock_spec(config)), config) for config in configs)
    recomputing.load_state_dict(plain.state_dict())
    config = plain.config
    inputs = [randn(6, 1, config.hidden_size, grad=True) for _ in range(3)]
    routes = [randn(6, config.num_moe_experts).topk(config.moe_router_topk).indices for _ in range(2)] + [None]
    calls = []
    recomputing.router.register_forward_pre_hook(lambda *_: calls.append(None))
    for layer in (plain, recomputing):
        loss = 0
        for x, ids in zip(inputs, routes, strict=True):
            with replaying(layer, ids):
                loss = loss + layer(x)[0].square().sum()
        with replaying(layer, routes[1]):
            loss.backward()
    assert len(calls) == 6
    assert_near(gradients(recomputing), gradients(plain))
    assert_near(*(moekit.collect_stats(layer)[0].tokens_per_expert for layer in (recomputing, plain)))


def test_the_layers_own_recompute():
    run_on(2, _the_layers_own_recompute)
