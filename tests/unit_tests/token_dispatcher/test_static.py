"""`static_dispatch`: the whole layer, forward and backward, replayed from one capture."""

import pytest
import torch
import torch.distributed as dist

import moekit
from tests.ranks import device, run_on
from tests.recorded_graphs import graphs
from tests.tensors import assert_near, gradients, randn
from tests.unit_tests.token_dispatcher.test_scale import layer_with

TOKENS = 6
ROUTER = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_load_balancing_type": ["aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [0.1, 0.2],
    "moe_z_loss_coeff": 0.01,
}


def step(layer, x, padding, dy):
    layer.zero_grad()
    x.grad = None
    y = layer(x, padding)
    y.backward(dy)
    return {"y": y, "dx": x.grad, **gradients(layer)}


def draw(seed):
    torch.manual_seed(10 * seed + dist.get_rank())
    return randn(TOKENS, 6, grad=True), randn(TOKENS) > 1, randn(TOKENS, 6)


def logs(layer):
    (stats,) = moekit.collect_stats(layer)
    load = layer.router.local_tokens_per_expert
    return {"counts": stats.tokens_per_expert, "aux": stats.aux_loss, "z": stats.z_loss, "load": load}, stats.bytes_sent


def _replays(options):
    layer, eager_static = (layer_with(**ROUTER | options, static_dispatch=True) for _ in range(2))
    dynamic = layer_with(**ROUTER | options)
    inputs = draw(0)
    for each in (layer, eager_static, dynamic):
        step(each, *draw(0))
    with graphs():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = step(layer, *inputs)
    for seed in (1, 2, 3):
        for each in (layer, eager_static, dynamic):
            each.router.expert_bias[:3] = 9 * (seed == 2)  # then every token goes to rank 0
        for buffer, values in zip(inputs, draw(seed), strict=True):
            buffer.data.copy_(values)
        graph.replay()
        step(eager_static, *draw(seed))
        assert_near(outputs, step(dynamic, *draw(seed)))
    actual, sent = logs(layer)
    assert_near(actual, logs(dynamic)[0])
    assert sent == logs(eager_static)[1]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (4, {}),
        (4, {"ranks_per_node": 2, "dispatch_dtype": "fp8"}),
        (4, {"ranks_per_node": 2, "overlap_chunks": 2}),
    ],
    ids=str,
)
def test_one_capture_serves_any_routing(ranks, options):
    run_on(ranks, _replays, options)


def _without_it():
    layer = layer_with()
    step(layer, *draw(0))
    inputs = draw(1)
    assert "only with static_dispatch=True" in refusal_to_capture(step, layer, *inputs)


def refusal_to_capture(function, *args):
    with graphs(), pytest.raises(RuntimeError) as raised, torch.cuda.graph(torch.cuda.CUDAGraph()):
        function(*args)
    return str(raised.value)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.nonzero, lambda x: x.tolist(), lambda x: x[x > 0]])
def test_a_capture_refuses_to_read_on_the_host(read):
    assert "captur" in refusal_to_capture(read, randn(1))


def test_the_plain_dispatcher_cannot_be_captured():
    run_on(4, _without_it)


def _refusals():
    rank = dist.get_rank()
    layer = layer_with(static_dispatch=True)
    with pytest.raises(ValueError, match=r"must pass as many tokens.* they have \[3, 4, 5, 6\]"):
        layer(randn(3 + rank, 6))
    layer(randn(3, 6))
    assert "one call of the same shape" in refusal_to_capture(layer, randn(4, 6))
    if device().type == "cpu":  # on a GPU, a failed assertion ends the process
        with pytest.raises((ValueError, RuntimeError), match="must pass as many tokens"):
            layer(randn(3 + (rank == 2), 6))


def test_ranks_with_different_token_counts_all_raise():
    run_on(4, _refusals)


def _with_a_changed_option():
    static, dynamic = (layer_with(static_dispatch=each) for each in (True, False))
    for coefficient in (0.1, 0.2):
        static.config.moe_aux_loss_coeff = dynamic.config.moe_aux_loss_coeff = coefficient
        assert_near(step(static, *draw(0)), step(dynamic, *draw(0)))
    if device().type == "cpu":  # on a GPU, a failed assertion ends the process
        static.config.moe_aux_loss_coeff = 0.1 * dist.get_rank()
        with pytest.raises(RuntimeError, match="same config"):
            step(static, *draw(0))


def test_an_option_may_change_between_calls_on_all_ranks_alike():
    run_on(4, _with_a_changed_option)
