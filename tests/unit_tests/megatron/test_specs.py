import dataclasses
import warnings

import pytest
import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import experts as stock_experts
from megatron.core.transformer.moe import moe_layer as stock
from megatron.core.transformer.spec_utils import ModuleSpec

from moekit.megatron import (
    MoELayer,
    experts,
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
    swap_moe,
)
from moekit.megatron.compat import open_slot
from tests.megatron_setup import build_gpt, build_layer, make_config, start, stock_spec
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn

OTHER_LINEARS = ModuleSpec(stock_experts.SequentialMLP, submodules=MLPSubmodules(torch.nn.Linear, torch.nn.Linear))


def spec_with(**submodules):
    """A stock layer spec with other things in the MoE layer's slots."""
    spec = stock_spec(make_config())
    parts = dataclasses.replace(open_slot(spec.submodules.mlp)[1], **submodules)
    spec.submodules.mlp = ModuleSpec(module=stock.MoELayer, submodules=parts)
    return spec


def te_grouped_spec():
    return spec_with(experts=ModuleSpec(module=stock_experts.TEGroupedMLP))


def test_swap_moe_returns_a_copy_and_may_be_repeated():
    spec = stock_spec(make_config())
    swapped = swap_moe(spec)
    assert open_slot(spec.submodules.mlp)[0] is stock.MoELayer
    assert swapped.submodules.mlp.module is MoELayer
    assert swapped.submodules.mlp.submodules.experts is experts.GroupedMLP
    assert swapped.submodules.self_attention == spec.submodules.self_attention
    assert swap_moe(swapped) == swapped


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (gpt_layer_specs.get_gpt_layer_local_spec, "no MoE layer to replace"),
        (lambda: spec_with(router=torch.nn.Identity), "only Megatron's TopKRouter"),
        (lambda: spec_with(experts=torch.nn.Identity), "only Megatron's own experts"),
        (lambda: spec_with(experts=OTHER_LINEARS), "only Megatron's own linears"),
    ],
)
def test_swap_moe_ignores_nothing(spec, message):
    with pytest.raises(ValueError, match=message):
        swap_moe(spec())


def test_megatron_knows_the_experts_by_their_class():
    assert issubclass(experts.GroupedMLP, stock_experts.SequentialMLP)
    assert issubclass(experts.SequentialMLP, stock_experts.SequentialMLP)
    assert issubclass(experts.TEGroupedMLP, stock_experts.TEGroupedMLP)


def _mixed_block():
    start()
    gpt = build_gpt(make_config(num_layers=4, moe_layer_freq=2), ours=True)
    return [(layer.is_moe_layer, isinstance(layer.mlp, MoELayer)) for layer in gpt.decoder.layers]


def test_a_block_keeps_its_dense_layers():
    assert run_on(1, _mixed_block) == [[(True, True), (False, False)] * 2]


def _experts_class(in_spec):
    start()
    config = make_config(moe_grouped_gemm=not in_spec)
    return type(build_layer(get_gpt_layer_local_spec(8, moe_grouped_gemm=in_spec), config).experts)


def test_the_spec_chooses_the_experts_and_outranks_the_config():
    assert run_on(1, _experts_class, True) == [experts.GroupedMLP]
    assert run_on(1, _experts_class, False) == [experts.SequentialMLP]


def _router_bias(swapped, options):
    start()
    config = make_config(add_bias_linear=True)
    spec = swap_moe(stock_spec(config), **options) if swapped else get_gpt_layer_local_spec(8, **options)
    with warnings.catch_warnings(record=True, action="default") as caught:
        layers = [build_layer(spec, config) for _ in range(3)]
    return layers[0].router.bias is not None, sum("router bias" in str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("swapped", "options", "has_bias", "times_warned"),
    [
        (False, {}, False, 1),
        (False, {"router_bias": False}, False, 0),
        (False, {"router_bias": True}, True, 0),
        (True, {}, True, 0),
        (True, {"router_bias": False}, False, 0),
    ],
)
def test_router_bias(swapped, options, has_bias, times_warned):
    assert run_on(1, _router_bias, swapped, options) == [(has_bias, times_warned)]


def _te_layout():
    start()
    config = make_config(num_moe_experts=2)
    ours, reference = build_layer(swap_moe(te_grouped_spec()), config), build_layer(stock_spec(config), config)
    weights = {}
    for name, parameter in reference.named_parameters():
        parameter.data.copy_(randn(*parameter.shape))
        parts = name.split(".")
        weights[f"experts.{parts[3]}.{parts[4]}{parts[2]}" if parts[0] == "experts" else name] = parameter
    ours.load_state_dict(weights)
    x = randn(6, 2, 16)
    assert_near(ours(x)[0], reference(x)[0])
    return list(ours.experts.state_dict())


def test_under_transformer_engines_grouped_spec_parameters_take_its_names():
    names = ["weight0", "bias0", "weight1", "bias1", "_extra_state"]
    assert run_on(1, _te_layout) == [[f"{linear}.{name}" for linear in ("linear_fc1", "linear_fc2") for name in names]]


def _against_transformer_engine(grouped):
    start()
    config = make_config(transformer_impl="transformer_engine", use_cpu_initialization=False)
    ours = build_layer(get_gpt_layer_with_transformer_engine_spec(8, grouped, router_bias=True), config)
    theirs = build_layer(gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(8, grouped), config)
    ours.load_state_dict(theirs.state_dict())
    x = randn(16, 2, 16)
    assert_near(ours(x)[0], theirs(x)[0], torch.float16)  # Transformer Engine multiplies fp32 in TF32
    return [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]


@pytest.mark.parametrize("grouped", [True, False])
def test_transformer_engine_spec_matches_stock_or_says_what_is_missing(grouped):
    if HAVE_TE and device().type == "cuda":
        assert all(run_on(1, _against_transformer_engine, grouped))
    elif HAVE_TE:
        assert get_gpt_layer_with_transformer_engine_spec(8, grouped).submodules.mlp.module is MoELayer
    else:
        with pytest.raises(ImportError, match="needs Transformer Engine"):
            get_gpt_layer_with_transformer_engine_spec(8, grouped)
