import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F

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
    "kind", [{"moe_grouped_gemm": False}, {"backend": "cpu"}, {"backend": "grouped_mm"}], ids=str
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


def test_trains_after_inference_mode_and_a_copy():
    layer, x = make_layer(activation_func=torch.tanh), randn(4, 10)
    expected = run(layer, x)
    with torch.inference_mode():
        assert_near(layer(x), expected["y"])
    assert_near(run(copy.deepcopy(layer), x), expected)


def test_under_torch_compile():
    layer, x = make_layer(), randn(4, 10)
    expected = run(layer, x)
    layer.compile(backend="aot_eager")
    assert_near(run(layer, x), expected)
    assert moekit.collect_stats(layer)[0].tokens_per_expert.sum() == 2 * 4 * 2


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
