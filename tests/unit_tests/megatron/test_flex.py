"""moekit's router and experts around Megatron's `flex` dispatcher, with a stand-in for DeepEP."""

import pytest
import torch
import torch.distributed as dist

import moekit
from tests.megatron_setup import slow_paths
from tests.ranks import run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.deep_ep import Buffer, deep_ep
from tests.unit_tests.megatron.test_gpt import _overlapped
from tests.unit_tests.megatron.test_layer import both_layers, run
from tests.unit_tests.megatron.test_options import BASE, SHARED

FLEX = {"moe_token_dispatcher_type": "flex", "moe_router_dtype": "fp32", "add_bias_linear": False}
PLAIN = BASE | FLEX | {"moe_token_dispatcher_type": "alltoall"}


@deep_ep()
def _against_stock(fields, layout, dtype):
    """Stock's all-to-all also shows that the stand-in is right."""
    ep = dist.get_world_size() // layout.get("tp", 1)
    fields |= {"params_dtype": dtype, "bf16": dtype == torch.bfloat16}
    ours, stock = both_layers(ep, BASE | FLEX | fields, layout=layout)
    _, without_deep_ep = both_layers(ep, PLAIN | fields, layout=layout)
    x, dy = randn(7, 2, 16, dtype=dtype), randn(7, 2, 16, dtype=dtype)
    Buffer.loads = None
    actual = run(ours, x, dy)
    assert Buffer.loads is not None
    for reference in (stock, without_deep_ep):
        assert_near(actual, run(reference, x, dy), dtype)
    assert slow_paths() == []


@pytest.mark.parametrize(
    ("fields", "layout", "dtype"),
    [
        (SHARED, {}, torch.float32),
        ({"moe_expert_capacity_factor": 0.7}, {}, torch.float32),
        ({}, {"tp": 2}, torch.float32),
        ({}, {}, torch.bfloat16),
    ],
    ids=["shared expert", "capacity", "expert tensor parallelism", "bf16"],
)
def test_outputs_gradients_and_logs_match_stock(fields, layout, dtype):
    run_on(2, _against_stock, fields, layout, dtype)


@deep_ep()
def _with_padding(real_by_rank):
    """The real tokens come first, so stock can be given them alone, or one that has no gradient."""
    no_losses = {"moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": None}
    _, stock = both_layers(2, PLAIN | no_losses)
    ours, _ = both_layers(2, BASE | FLEX | no_losses)
    real = real_by_rank[dist.get_rank()]
    x, dy = randn(12, 1, 16), randn(12, 1, 16)
    x[real:] = torch.nan
    actual = run(ours, x, dy, padding_mask=x[..., 0].T.isnan())
    loads = Buffer.loads
    kept = max(real, 1)
    expected = run(stock, x[:kept].nan_to_num(), dy[:kept] * bool(real))
    for name in ("y", "dx"):
        assert not actual[name][real:].any()
        actual[name], expected[name] = actual[name][:real], expected[name][:real]
    assert_near(actual, expected)
    return loads, moekit.collect_stats(ours)[0].tokens_per_expert.tolist()


@pytest.mark.parametrize("real_by_rank", [(3, 5), (4, 0)], ids=str)
def test_deep_ep_is_given_no_padding(real_by_rank):
    received, routed = zip(*run_on(2, _with_padding, real_by_rank), strict=True)
    assert received[0] + received[1] == torch.tensor(routed).sum(0).tolist()


@deep_ep()
def _in_the_overlap_schedule():
    return _overlapped(True, {}, **FLEX)


def test_megatrons_overlap_schedule_with_delayed_gradients():
    assert run_on(2, _in_the_overlap_schedule) == [{"router": 1, "shared_experts": 1}] * 2


def _chosen_by_weight():
    ours, _ = both_layers(1, BASE, dispatcher="stock")
    vars(ours.config).update(moe_token_dispatcher_type="flex", moe_flex_dispatcher_backend="ncclep")
    x = randn(8, 1, 16)
    probs, _ = ours.router(x, torch.ones_like(x[..., 0], dtype=torch.bool))
    assert probs.max() < 1e-30
    return probs.topk(ours.config.moe_router_topk).indices.flatten().bincount().tolist()


def test_padding_is_spread_for_the_versions_of_nccl_ep_that_get_no_mask():
    assert run_on(1, _chosen_by_weight) == [[BASE["moe_router_topk"]] * 8]
