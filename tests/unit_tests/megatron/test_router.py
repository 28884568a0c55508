"""The router as a Megatron user meets it: through a spec and a live `TransformerConfig`."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer import TransformerConfig

import moekit
from moekit.megatron import MoELayer, Router, get_gpt_layer_local_spec
from moekit.megatron.compat import pop_logged_losses
from tests.megatron_setup import start
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn


def make_layer(experts, ep=1, group_score=None, **fields):
    start(ep)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=12,
        num_attention_heads=4,
        num_moe_experts=experts,
        use_cpu_initialization=True,
        expert_model_parallel_size=ep,
        **{"moe_router_topk": 2, "moe_aux_loss_coeff": 0} | fields,
    )
    spec = get_gpt_layer_local_spec(
        num_experts=experts, moe_grouped_gemm=False, router_bias=False, group_score=group_score
    )
    return MoELayer(config, spec.submodules.mlp.submodules).to(device()), config


def router_gradient(layer, x):
    layer.zero_grad()
    layer(x)[0].sum().mul_(0).backward()
    return layer.router.weight.grad


def _losses_on_a_live_config(field):
    layer, config = make_layer(4)
    x = randn(32, 2, 12)
    assert isinstance(layer.router, Router)
    assert sum(each.numel() for each in layer.router.parameters()) == 48
    assert not router_gradient(layer, x).any()

    setattr(config, field, 1)
    weight = layer.router.weight.detach().double().requires_grad_()
    logits = x.view(64, 12).double() @ weight.T
    shares = logits.topk(2).indices.flatten().bincount(minlength=4) / 128
    losses = {
        "moe_aux_loss_coeff": 4 * (shares * logits.softmax(1).mean(0)).sum(),
        "moe_z_loss_coeff": logits.logsumexp(1).square().mean(),
    }
    losses[field].backward()
    assert_near(router_gradient(layer, x), weight.grad)
    moekit.set_aux_loss_scale(layer, 0.25)
    assert_near(router_gradient(layer, x), weight.grad / 4)
    assert not any(sums.any() for sums in pop_logged_losses().values())  # a layer without a number is not logged
    return float(weight.grad.abs().sum())


@pytest.mark.parametrize("field", ["moe_aux_loss_coeff", "moe_z_loss_coeff"])
def test_losses_reach_the_router_only_when_set(field):
    assert run_on(1, _losses_on_a_live_config, field)[0] > 0


def _limited_to_two_devices(experts, k):
    layer, config = make_layer(experts, ep=8, group_score="max", moe_router_topk_limited_devices=2, moe_router_topk=k)
    assert sum(each.numel() for each in layer.router.parameters()) == 12 * experts
    torch.manual_seed(dist.get_rank())
    x = randn(32, 2, 12)
    logits = x.view(64, 12).double() @ layer.router.weight.double().T
    best_devices = logits.view(64, 8, -1).amax(2).topk(2).indices
    allowed = (torch.arange(experts, device=device())[None, :, None] // (experts // 8) == best_devices[:, None]).any(2)
    chosen = logits.masked_fill(~allowed, -torch.inf).topk(k).indices
    expected_map = torch.zeros_like(allowed).scatter(1, chosen, True)

    for pre_softmax in (True, False, True):
        config.moe_router_pre_softmax = pre_softmax
        config.moe_router_topk_scaling_factor = 16.0 if pre_softmax else None
        with torch.no_grad():
            probs, routing_map = layer.router(x)
        assert probs.shape == routing_map.shape == (64, experts)
        assert torch.equal(routing_map, expected_map)
        after = logits.masked_fill(~expected_map, -torch.inf).softmax(1)
        assert_near(probs, 16 * logits.softmax(1) * expected_map if pre_softmax else after)
    assert layer(x)[0].shape == x.shape

    def most_devices(routes):
        return int(routes.view(64, 8, -1).any(2).sum(1).max())

    return most_devices(routing_map), most_devices(torch.zeros_like(allowed).scatter(1, logits.topk(k).indices, True))


def test_eight_experts_on_eight_ranks_limited_to_two_devices():
    assert run_on(8, _limited_to_two_devices, 8, 2) == [(2, 2)] * 8


def test_the_device_limit_where_it_binds():
    assert run_on(8, _limited_to_two_devices, 32, 5) == [(2, 5)] * 8
