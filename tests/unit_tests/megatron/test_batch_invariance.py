"""`batch_invariant_mode` under Megatron, whose shared expert is its own module."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from moekit.megatron import add_lora, swap_moe
from tests.invariance import differing
from tests.megatron_setup import build_layer, make_config, start, stock_spec
from tests.ranks import run_on
from tests.tensors import assert_near, gradients, randn

FIELDS = {
    "hidden_size": 72,
    "moe_ffn_hidden_size": 36,
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
    "moe_router_score_function": "sigmoid",
    "moe_shared_expert_intermediate_size": 22,
    "moe_shared_expert_gate": True,
    "moe_latent_size": 20,
}


def build(ep=1, fields=None, **options):
    """`fields` are set after Megatron's checks, which ask for FlashAttention."""
    config = make_config(ep, **FIELDS)
    vars(config).update(fields or {})
    torch.manual_seed(0)
    return build_layer(swap_moe(stock_spec(config), **options), config)


def run(layer):
    return lambda x: [layer.train(torch.is_grad_enabled())(x[:, None])[0]]


def _same_bits(ep, tp, fields, options):
    start(ep, tp=tp)
    layer, plain = build(ep, fields, **options), build(ep)
    plain.load_state_dict(layer.state_dict())
    torch.manual_seed(dist.get_rank())
    x = randn(100, 72)
    assert differing(run(layer), x) == []
    assert differing(run(plain), x)
    for each in (layer, plain):
        each.train()(x[:, None])[0].backward(x[:, None])
    assert_near(gradients(layer), gradients(plain))
    add_lora(layer, 3)
    for parameter in layer.experts.lora.parameters():
        parameter.data.normal_()
    assert differing(run(layer), x) == []
    layer.requires_grad_(False)  # torch then takes `bmm` for an input with these strides
    assert differing(lambda x: [layer(x[None].transpose(0, 1))[0]], x) == []


@pytest.mark.parametrize(
    ("ep", "tp", "fields", "options"),
    [
        (2, 1, {"batch_invariant_mode": True, "bias_activation_fusion": True}, {}),
        (
            1,
            2,
            {"recompute_granularity": "selective", "recompute_modules": ["shared_experts"]},
            {"batch_invariant_mode": True},
        ),
    ],
    ids=["Megatron's field", "the keyword"],
)
def test_a_token_has_the_same_bits_in_any_batch(ep, tp, fields, options):
    run_on(2, _same_bits, ep, tp, fields, options)


def _refusals():
    start()
    for message, fields, options in (
        ("does not support moe_router_force_biased", {"moe_router_force_biased": 0.5}, {}),
        ("does not support moe_expert_rank_capacity_factor", {"moe_expert_rank_capacity_factor": 1.5}, {}),
        ("does not support use_grouped_gemm_for_shared_expert", {"use_grouped_gemm_for_shared_expert": True}, {}),
        ("needs moekit's experts, but experts='stock'", {}, {"experts": "stock"}),
        ("needs moekit's dispatcher", {}, {"dispatcher": "stock"}),
    ):
        with pytest.raises(ValueError, match=f"batch_invariant_mode {message}"):
            build(fields=fields | {"batch_invariant_mode": True}, **options)
    layer = build(batch_invariant_mode=True)
    layer.experts.local_experts[0].linear_fc1.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"batch_invariant_mode needs the fused experts, .* has a hook"):
        layer(randn(2, 1, 72))


def test_what_the_mode_cannot_reach_is_refused():
    run_on(1, _refusals)
