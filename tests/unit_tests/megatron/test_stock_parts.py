"""A field that only one of Megatron's parts implements keeps that part, and the start-up line names the field."""

from unittest.mock import patch

import pytest
import torch
from megatron.core.inference import utils as inference
from megatron.core.quantization.quant_config import RecipeConfig

import moekit.megatron
from benchmarks.host_work.grouped_linear import GroupedLinear
from moekit.megatron import swap_moe
from moekit.megatron.experts import GroupedMLP
from tests.environment import needs_megatron
from tests.megatron_setup import build_layer, make_config, start, stock_spec
from tests.ranks import run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.test_installation import printed_by
from tests.unit_tests.megatron.test_layer import run
from tests.unit_tests.megatron.test_models import BASE, OVERLAP, both_layers
from tests.unit_tests.megatron.test_specs import te_grouped_spec

PADDED = {"moe_pad_experts_for_cuda_graph_inference": True}
RECIPE = {"quant_recipe": RecipeConfig(matchers=[], config_dict={})}


def _line_with(fields):
    """The fields are set after Megatron's checks, which ask for Transformer Engine."""
    start(2)
    config = make_config(2, **BASE)
    stock = build_layer(stock_spec(config), config)
    vars(config).update(fields)
    with moekit.megatron.install():
        ours = build_layer(stock_spec(config), config)
    ours.load_state_dict(stock.state_dict())
    x, results = randn(6, 2, 16), []
    if OVERLAP.keys() <= fields.keys():  # Megatron's own linears have no `backward_dw`
        return printed_by(lambda: ours(x))
    lines = printed_by(lambda: results.append(run(ours, x, x)))
    assert_near(results[0], run(stock, x, x))
    return lines


@pytest.mark.parametrize(
    ("fields", "dispatcher", "experts"),
    [
        (RECIPE, "moekit's, all-to-all", "SequentialMLP, because quant_recipe=<RecipeConfig>"),
        *(
            pytest.param(*row, marks=needs_megatron("0.20"))
            for row in (
                (PADDED, "because moe_pad_experts_for_cuda_graph_inference=True", "moekit's"),
                ({"moe_paged_stash": True}, "because moe_paged_stash=True", "because moe_paged_stash=True"),
                ({"moe_shortcut_connection": True}, "because moe_shortcut_connection=True", "moekit's"),
                (RECIPE | OVERLAP, "because overlap_dispatch_backward_with_experts_wgrad=True", "quant_recipe"),
                (RECIPE | OVERLAP | PADDED, "because moe_pad_experts_for_cuda_graph_inference=True", "quant_recipe"),
            )
        ),
    ],
    ids=lambda each: ", ".join(each) if isinstance(each, dict) else "",
)
def test_the_part_is_kept_and_the_line_says_why(fields, dispatcher, experts):
    (line,) = run_on(2, _line_with, fields)[0]
    router_part, dispatcher_part, experts_part = line.split(" | ")[:3]
    assert router_part == "router: moekit's"
    assert dispatcher in dispatcher_part
    assert experts in experts_part


def _asked_for_moekits(part):
    start()
    config = make_config()
    vars(config).update(moe_paged_stash=True)
    with pytest.raises(ValueError, match=f"{part}='moekit' does not support moe_paged_stash=True. Use {part}='auto'"):
        build_layer(swap_moe(stock_spec(config), **{part: "moekit"}), config)


@pytest.mark.parametrize("part", ["experts", "dispatcher"])
def test_insisting_on_moekits_part_is_an_error(part):
    run_on(1, _asked_for_moekits, part)


@torch.no_grad()
def _decoding_with_padding():
    ours, stock = both_layers(2, {}, late=PADDED)
    x = randn(4, 1, 16)
    expected = stock.eval()(x)[0]
    ours.eval()
    for is_padded in (True, False):
        with patch.object(inference, "moe_layer_cache", None):
            inference.set_decode_expert_padding(ours, is_padded, 4 if is_padded else None)
        assert ours.token_dispatcher.drop_and_pad == is_padded
        assert_near(ours(x)[0], expected)


@needs_megatron("0.17")
def test_the_inference_engine_can_switch_padding_on_and_off():
    run_on(2, _decoding_with_padding)


def _with_quantisation_switched_off(swap):
    ours, stock = both_layers(1, {"fp8": False, "fp4": False}, **swap)
    x = randn(6, 2, 16)
    assert_near(run(ours, x, x), run(stock, x, x))
    return type(ours.experts) is GroupedMLP


@pytest.mark.parametrize("swap", [{}, {"experts": "moekit", "max_rows_per_pass": 5}], ids=str)
def test_false_is_no_quantisation(swap):
    """Megatron's own tests pass it in place of None."""
    assert run_on(1, _with_quantisation_switched_off, swap) == [True]


class CachingLinear(GroupedLinear):
    """Until this is set, Megatron may tell Transformer Engine to overwrite `main_grad` in a first call's backward."""

    disable_parameter_transpose_cache = False
    __module__ = GroupedLinear.__module__


def _always_accumulates(ep, options):
    start(ep)
    spec = te_grouped_spec()
    linears = spec.submodules.mlp.submodules.experts.submodules
    linears.linear_fc1 = linears.linear_fc2 = CachingLinear
    layer = build_layer(swap_moe(spec, experts="stock", **options), make_config(ep, add_bias_linear=False))
    return {each.disable_parameter_transpose_cache for each in layer.experts.children()}


@pytest.mark.parametrize(
    ("ep", "options", "has_chunks"),
    [(2, {"overlap_chunks": 2}, True), (1, {"max_rows_per_pass": 5}, True), (1, {"overlap_chunks": 2}, False)],
)
def test_the_first_chunk_must_not_overwrite_the_gradients_of_the_others(ep, options, has_chunks):
    assert run_on(ep, _always_accumulates, ep, options) == [{has_chunks}] * ep
