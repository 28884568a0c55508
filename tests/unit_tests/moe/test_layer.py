import copy
import dataclasses
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import moekit
from tests.ranks import device
from tests.tensors import assert_near, gradients, randn, tensor

CONFIG = moekit.MoEConfig(
    hidden_size=10,
    num_moe_experts=6,
    moe_ffn_hidden_size=7,
    gated_linear_unit=True,
    activation_func=F.silu,
    moe_aux_loss_coeff=0.1,
    moe_z_loss_coeff=0.01,
    init_method_std=0.3,
)
each_kind = pytest.mark.parametrize(
    "kind", [{"moe_grouped_gemm": False}, {"backend": "cpu"}, {"backend": "grouped_mm"}, {"backend": "triton"}], ids=str
)


def make_layer(**fields):
    torch.manual_seed(1)
    layer = moekit.MoELayer(dataclasses.replace(CONFIG, **fields)).to(device())
    for bias in (layer.experts.bias1, layer.experts.bias2):
        bias.data.copy_(randn(*bias.shape))
    return layer


def run(layer, x, **options):
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y = layer(x, **options)
    y.square().sum().backward()
    return {"y": y, "dx": x.grad, **gradients(layer)}


@each_kind
def test_fp32_matches_the_loop_in_float64(kind):
    x = randn(10, 5, 3).permute(1, 2, 0)
    assert_near(run(make_layer(**kind), x), run(make_layer(moe_grouped_gemm=False).double(), x.double()))


def test_both_experts_have_the_same_parameters():
    fused, loop = make_layer().experts, make_layer(moe_grouped_gemm=False).experts
    assert (type(fused), type(loop)) == (moekit.GroupedMLP, moekit.SequentialMLP)
    shapes = {"weight1": (6, 14, 10), "weight2": (6, 10, 7), "bias1": (6, 14), "bias2": (6, 10)}
    assert {name: each.shape for name, each in fused.named_parameters()} == shapes
    torch.testing.assert_close(fused.state_dict(), loop.state_dict(), rtol=0, atol=0)


def test_initial_weights_depend_on_the_seed_and_the_expert_alone():
    def build(seed, **place):
        torch.manual_seed(seed)
        return moekit.GroupedMLP(CONFIG, **place, device=device()).weight2, torch.rand(1)

    whole, next_number = build(3)
    for ep_size in (2, 3, 6):
        parts, next_numbers = zip(*(build(3, ep_rank=rank, ep_size=ep_size) for rank in range(ep_size)), strict=True)
        assert torch.equal(torch.cat(parts), whole)
        assert all(each == next_number for each in next_numbers)  # so the layers built next agree too
    assert len({*whole[:, 0, 0].tolist(), *build(4)[0][:, 0, 0].tolist()}) == 12
    assert whole.std().item() == pytest.approx(0.3, rel=0.15)


@each_kind
def test_padding_gives_zeros_and_the_unpadded_gradients(kind):
    layer, x, padding = make_layer(**kind), randn(6, 10), tensor([False, True, False, False, True, False])
    expected = run(layer, x[~padding])
    actual = run(layer, x.masked_fill(padding[:, None], torch.nan), padding_mask=padding)
    for name in ("y", "dx"):
        assert not actual[name][padding].any()
        actual[name] = actual[name][~padding]
    assert_near(actual, expected)


@each_kind
@pytest.mark.parametrize("tokens", [0, 3])
def test_no_real_tokens_give_zero_gradients(kind, tokens):
    result = run(make_layer(**kind), randn(tokens, 10), padding_mask=tensor([True] * tokens, dtype=torch.bool))
    assert result["y"].shape == (tokens, 10)
    assert not any(each.any() for each in result.values())


@each_kind
def test_a_nan_stays_in_its_token(kind):
    layer, x = make_layer(**kind), randn(6, 10)
    clean = layer(x)
    x[2, 0] = torch.nan
    y = layer(x)
    assert y.isnan().any(1).tolist() == [False, False, True, False, False, False]
    assert_near(y[[0, 1, 3, 4, 5]], clean[[0, 1, 3, 4, 5]])


@each_kind
def test_autocast(kind):
    layer, x = make_layer(**kind), randn(20, 10)
    expected = run(layer, x)
    with torch.autocast(device().type, torch.bfloat16):
        actual = run(layer, x)
    assert actual["y"].dtype == torch.bfloat16
    assert_near(actual, expected, torch.bfloat16)


@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_dispatch_mode_may_cover_one_pass_of_a_checkpoint(counted):
    layer = make_layer(calculate_per_token_loss=True)
    x = randn(9, 10, grad=True)
    expected = run(layer, x)
    layer.zero_grad()
    with FlopCounterMode(display=False) if counted == "forward" else nullcontext():
        y = checkpoint(layer, x, use_reentrant=False)
    with FlopCounterMode(display=False) if counted == "backward" else nullcontext():
        y.square().sum().backward()
    assert_near({"y": y, "dx": x.grad, **gradients(layer)}, expected)
    assert moekit.collect_stats(layer)[0].tokens_per_expert.sum() == 2 * 9 * 2


def test_trains_after_inference_mode_and_a_copy():
    layer, x = make_layer(activation_func=torch.tanh), randn(4, 10)
    expected = run(layer, x)
    with torch.inference_mode():
        assert_near(layer(x), expected["y"])
    assert_near(run(copy.deepcopy(layer), x), expected)


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.slow
def test_compiles_to_one_graph_whatever_the_tokens(backend, padded):
    torch.compiler.reset()
    layer, plain = make_layer(backend=backend), make_layer(moe_grouped_gemm=False)
    layer.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    for call, tokens in enumerate((9, 23, 4)):
        x, mask = randn(tokens, 10), randn(tokens) > 1 if padded else None
        for each in (layer, plain):
            moekit.set_aux_loss_scale(each, 1 + call)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_near(run(layer, x, padding_mask=mask), run(plain, x, padding_mask=mask))
    (ours,), (theirs,) = map(moekit.collect_stats, (layer, plain))
    assert ours.tokens_per_expert.tolist() == theirs.tokens_per_expert.tolist()
    assert ours.aux_loss == pytest.approx(theirs.aux_loss)


@pytest.mark.slow
def test_with_the_default_compiler():
    torch.compiler.reset()
    layer, x = make_layer(gradient_accumulation_fusion=True), randn(9, 10)  # which finds no main_grad
    expected = run(layer, x)
    layer.compile(fullgraph=True)
    assert_near(run(layer, x), expected)


@each_kind
@pytest.mark.parametrize("tokens", [1, 5])
def test_inference_gives_the_training_output_and_counts(kind, tokens):
    layer, x = make_layer(**kind), randn(tokens, 10)
    expected, (stats,) = layer(x), moekit.collect_stats(layer)
    with torch.no_grad():
        assert_near(layer.eval()(x), expected)
    assert moekit.collect_stats(layer)[0].tokens_per_expert.tolist() == stats.tokens_per_expert.tolist()


@pytest.mark.parametrize("backend", ["cpu", "grouped_mm", "triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_are_added_to_main_grad(backend, dtype):
    layer = make_layer(backend=backend, gradient_accumulation_fusion=True, moe_router_dtype="fp32").to(dtype)
    x, weights = randn(2, 10, dtype=dtype), (layer.experts.weight1, layer.experts.weight2)  # some experts are idle
    expected = run(layer, x)
    for weight in weights:
        weight.main_grad, weight.grad_added_to_main_grad = torch.ones_like(weight, dtype=torch.float32), False
    for _ in range(2):
        actual = run(layer, x)
    for name, weight in zip(("experts.weight1", "experts.weight2"), weights, strict=True):
        assert weight.grad_added_to_main_grad
        assert not weight.grad.any()
        actual[name] = (weight.main_grad - 1) / 2
    assert_near(actual, expected, dtype)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(layer(x.requires_grad_()).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        ((5, 20), None, r"\[..., 10\], but is torch.float32 \[5, 20\]"),
        ((2, 3, 10), torch.zeros(3, 2, dtype=torch.bool), r"must be torch.bool \[2, 3\]"),
        ((2, 10), torch.ones(2, dtype=torch.int64), "True for padding, but is torch.int64"),
    ],
)
def test_bad_input_is_named(x, mask, message):
    with pytest.raises(ValueError, match=message):
        make_layer()(randn(*x), padding_mask=mask)
