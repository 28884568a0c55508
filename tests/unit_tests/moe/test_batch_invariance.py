"""`batch_invariant_mode` in the core: a token's bits in any batch, its gradients, and what is refused."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moekit import MoEConfig, MoELayer
from moekit.kernels import backends, invariant
from moekit.kernels.experts import cpu_platform
from moekit.kernels.experts.triton import tiles, tuned
from moekit.router.gates import GShardRouter, NoisyRouter
from tests.compiling import really_compiling
from tests.invariance import differing
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, randn

FP32, BF16 = torch.float32, torch.bfloat16
SWIGLU = {"gated_linear_unit": True, "activation_func": F.silu}
SHARED = {"moe_shared_expert_intermediate_size": 23, "moe_shared_expert_gate": True}
LATENT = {"moe_latent_size": 21, "moe_use_norm_before_up_proj": True}
SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
EVERY_PART = SWIGLU | SHARED | LATENT | SIGMOID | {"moe_router_dtype": "fp32", "normalization": "RMSNorm"}
FORMS = [
    EVERY_PART,
    SWIGLU | {"hidden_size": 320, "moe_ffn_hidden_size": 256, "add_bias_linear": False, "moe_router_topk": 2},
    SHARED | LATENT | {"router_bias": True, "moe_router_pre_softmax": True, "moe_aux_loss_coeff": 0.1},
    {"moe_router_score_function": "sqrtsoftplus", "moe_router_num_groups": 3, "moe_router_group_topk": 2},
    SWIGLU | {"moe_router_dtype": "fp64", "activation_func_tanh_clamp_scale": 2.0, "moe_mlp_glu_interleave_size": 1},
    {"activation_func": F.mish, "moe_router_load_balancing_type": "quantile_balancing"},
    SWIGLU | {"moe_grouped_gemm": False},
]


def build(dtype=FP32, group=None, router=None, **fields):
    sizes = {"hidden_size": 67, "moe_ffn_hidden_size": 35, "num_moe_experts": 6, "moe_router_topk": 3}
    config = MoEConfig(**sizes | {"batch_invariant_mode": True} | fields)
    layer = MoELayer(config, group, **({"router": router} if router else {}))
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_(0, 0.2)
    return layer.to(device(), dtype)


def results(layer, x, padding=None, **routes):
    """The logits, routes, weights and output. Without gradients it is a rollout, in evaluation mode."""
    layer.train(torch.is_grad_enabled())
    seen = []
    layer.router.compose(observer=lambda _, logits, routing, batch: seen.extend([logits, *routing]))
    y = layer(x, padding, **routes)
    return *seen, y


def among_padding(layer, x):
    """The tokens are every other row, between NaNs, and are not contiguous."""
    padded = torch.stack([x, torch.full_like(x, torch.nan)], 2).mT
    padding = torch.tensor([False, True], device=x.device).expand(len(x), 2)
    return [each.reshape(len(x), 2, -1)[:, 0] for each in results(layer, padded, padding)]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


batches = st.lists(
    st.tuples(st.integers(1, 1000), st.sampled_from([torch.no_grad, torch.enable_grad, torch.inference_mode])),
    min_size=2,
    max_size=2,
)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("form", range(len(FORMS)))
@settings(max_examples=2)
@given(seed=st.integers(0, 2**31), batches=batches)
def test_a_token_has_the_same_bits_in_any_batch(form, dtype, seed, batches):
    torch.manual_seed(seed)
    layer = build(dtype, **FORMS[form])
    x = randn(1000, layer.config.hidden_size, dtype=dtype)
    assert differing(partial(results, layer), x, [(1, torch.no_grad), (5, torch.inference_mode), *batches]) == []
    torch.testing.assert_close(among_padding(layer, x[:9]), results(layer, x[:9]), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_the_same_comparison_fails_with_the_mode_off(dtype):
    layer = build(dtype, **EVERY_PART, batch_invariant_mode=False)
    assert differing(partial(results, layer), randn(1000, 67, dtype=dtype), [(1, torch.no_grad)] * 8)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_threads_change_no_bit(dtype, set_threads):
    """Three threads cut torch's loops at odd places. One expert has most rows, so both ways to share work are taken."""
    layer = build(dtype, **EVERY_PART | {"moe_ffn_hidden_size": 1001, "num_moe_experts": 16, "moe_router_topk": 2})
    layer.router.expert_bias[0] = 1
    x = randn(500, 67, dtype=dtype)
    set_threads(1)
    expected = results(layer, x)
    set_threads(3)
    torch.testing.assert_close(results(layer, x), expected, rtol=0, atol=0)


def test_a_height_whose_rows_are_not_all_treated_alike_is_not_used(monkeypatch):
    """As MKL on AVX2: six rows at a time, and the rest in another order."""

    def by_sixes(left, right, out, rows):
        products = left[:, :, None] * right
        sixes = len(left) // 6 * 6
        return torch.cat([products[:sixes].cumsum(1)[:, -1], sum(products[sixes:].unbind(1))], out=out)

    monkeypatch.setattr(cpu_platform, "multiply", by_sixes)
    backends.forget_choices()
    try:
        multiply = invariant.batch_invariant(partial(F.linear, weight=torch.randn(5, 40)), "cpu")
        assert differing(lambda x: [multiply(x)], torch.randn(100, 40), [(99, torch.no_grad)]) == []
    finally:
        backends.forget_choices()


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: torch.einsum("th,he->te", x, w),
        lambda x, w: x @ w[:, 0],
        lambda x, w: (x @ w.expand(3, -1, -1)).sum(0),
        lambda x, w: torch.addmv(w[0, :1], x, w[:, 0], alpha=2),
        lambda x, w: torch.baddbmm(w[0], x[None], w[None], beta=0.5)[0],
        lambda x, w: torch.baddbmm(w[0] * torch.nan, x[None], w[None], beta=0)[0],
        lambda x, w: torch.cdist(x, w.T),
    ],
    ids=["einsum", "a vector", "a sum over stacked matrices", "addmv", "baddbmm", "an ignored bias", "distances"],
)
def test_other_ways_to_write_a_gate(product):
    x, w = randn(100, 67), randn(67, 13)
    gate = invariant.batch_invariant(product, "auto")
    assert differing(lambda x: [gate(x, w)], x) == []
    assert_near(gate(x, w), product(x.double(), w.double()))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_forward_mode_derivatives():
    layer = build(**SHARED, moe_grouped_gemm=False)
    plain = MoELayer(replace(layer.config, batch_invariant_mode=False)).to(device())
    plain.load_state_dict(layer.state_dict())
    x, tangent = randn(20, 67), randn(20, 67)
    assert_near(*(torch.func.jvp(each, (x,), (tangent,))[1] for each in (layer, plain)))


def test_replayed_routes_and_autocast():
    layer = build(**EVERY_PART)
    x = randn(200, 67)

    def replayed(x):
        with torch.autocast(x.device.type, BF16):
            return results(layer, x, expert_ids=x[:, :6].topk(3).indices)

    assert differing(replayed, x) == []
    assert differing(layer.router.route, x) == []


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_the_triton_kernels(dtype):
    sizes = {"hidden_size": 48, "moe_ffn_hidden_size": 32, "num_moe_experts": 3, "moe_router_topk": 2}
    layer = build(dtype, **EVERY_PART | sizes | {"moe_latent_size": 32, "backend": "triton"})
    x = randn(70, 48, dtype=dtype)
    assert differing(partial(results, layer), x, [(2, torch.no_grad)]) == []
    assert_near(results(layer, x[:9])[0], F.linear(x[:9].double(), layer.router.weight.double()))


def test_neither_the_load_nor_tuning_chooses_the_forward_pass_tiles(monkeypatch):
    """Only a GPU would show them in the bits."""
    from moekit.kernels.experts.triton import passes

    tall = tiles.default_tiling(tiles.architecture(device()), BF16, 1000)
    stored = tiles.default_tiling(90, BF16, 20)
    used = []
    planned = passes.plan_tiles
    monkeypatch.setattr(passes, "plan_tiles", lambda order, tiling: used.append(tiling) or planned(order, tiling))
    monkeypatch.setattr(tuned, "find", lambda *_: tuned.Entry(stored, stored))
    backends.forget_choices()
    try:
        layer = build(BF16, hidden_size=32, moe_ffn_hidden_size=16, num_moe_experts=3, backend="triton")
        layer(randn(1, 32, dtype=BF16)).sum().backward()
    finally:
        backends.forget_choices()
    assert used == [tall, stored]


def step(layer, x, run=None):
    x = x.detach().to(layer.router.weight.dtype).requires_grad_()
    layer.zero_grad()
    y = (layer if run is None else run)(x)
    y.backward(x.detach().flip(0))
    return {"y": y.detach(), "dx": x.grad, **gradients(layer)}


@pytest.mark.parametrize("form", [0, 2, 3])
def test_gradients_against_float64(form):
    layer = build(**FORMS[form])
    plain = {"batch_invariant_mode": False, "moe_grouped_gemm": False, "moe_router_dtype": None}
    exact = MoELayer(replace(layer.config, **plain)).to(device(), torch.float64)
    exact.load_state_dict(layer.state_dict())
    x = randn(100, 67)
    assert_near(step(layer, x), step(exact, x))


def test_selective_recompute_gives_the_same_bits():
    layer = build(**EVERY_PART)
    x = randn(40, 67)
    saving = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default])
    recomputed = partial(checkpoint, layer, use_reentrant=False, context_fn=saving)
    torch.testing.assert_close(step(layer, x, recomputed), step(layer, x), rtol=0, atol=0)


@pytest.mark.slow
def test_a_compiled_layer_gives_the_same_bits():
    layer = build(BF16, **EVERY_PART)
    x = randn(40, 67, dtype=BF16)
    with really_compiling():
        compiled = step(layer, x, torch.compile(layer))
    expected = step(layer, x)
    assert torch.equal(compiled["y"], expected["y"])
    assert_near(compiled, expected, BF16)
    with pytest.raises(NotImplementedError, match="cannot capture a layer with batch_invariant_mode"):
        torch.export.export(layer.eval(), (x,))


def _over_ranks(options):
    torch.manual_seed(0)
    layer = build(BF16, dist.group.WORLD, **EVERY_PART, **options)
    torch.manual_seed(dist.get_rank())
    assert differing(partial(results, layer), randn(100, 67, dtype=BF16)) == []


@pytest.mark.parametrize(
    "options",
    [{"moe_token_dispatcher_type": "allgather"}, {"max_rows_per_pass": 40, "dispatch_dtype": "fp8"}],
    ids=["all-gather", "chunks and fp8"],
)
def test_other_ranks_tokens_change_no_bit(options):
    run_on(2, _over_ranks, options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("moe_expert_capacity_factor", 1.0),
        ("moe_input_jitter_eps", 0.1),
        ("moe_router_force_load_balancing", True),
        ("moe_router_load_balancing_type", "sinkhorn"),
    ],
)
def test_an_option_that_ties_tokens_together_is_refused_as_it_is_built_and_later(name, value):
    message = f"batch_invariant_mode does not support {name}={value!r}"
    with pytest.raises(ValueError, match=message):
        build(**{name: value})
    layer = build()
    layer(randn(2, 67))
    setattr(layer.config, name, value)
    with pytest.raises(ValueError, match=message):
        layer(randn(2, 67))


@pytest.mark.parametrize("router", [NoisyRouter, GShardRouter])
def test_a_gate_may_not_draw_random_numbers(router):
    layer = build(router=router, moe_router_topk=2)
    with pytest.raises(ValueError, match="batch_invariant_mode cannot go with a router's jitter, noise or sampling"):
        layer(randn(2, 67))
    layer.eval()(randn(2, 67))


def test_other_refusals():
    with pytest.raises(ValueError, match="batch_invariant_mode cannot use the grouped_mm back end"):
        build(backend="grouped_mm")(randn(2, 67))
    with pytest.raises(ValueError, match="beside batch_invariant_mode it needs moe_ep_invariant_combine=True"):
        build(max_rank_load=1.5)
    layer = build(batch_invariant_mode=False)
    layer.config.batch_invariant_mode = True
    with pytest.raises(ValueError, match="batch_invariant_mode cannot change once the router is built"):
        layer(randn(2, 67))
