"""The op on Hopper's kernels, against float64: on an sm90 GPU if there is one, and otherwise on their stand-in."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moekit import expert_mlp
from moekit.cli.doctor import tuned_shapes
from moekit.kernels import backends
from moekit.kernels.checks import check
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.low_rank import Adapters
from moekit.kernels.experts.op import Options, fused_experts
from moekit.kernels.experts.operands import Call, ExpertWeights, Needs
from moekit.kernels.experts.triton import choice, tiles, tuned
from moekit.kernels.experts.triton.choice import ExpertsCase
from moekit.kernels.experts.triton.hopper import gl
from moekit.kernels.experts.triton.tiles import hopper_tiling
from moekit.kernels.permute.permutation import sort_in_torch
from tests.ranks import device
from tests.tensors import assert_near, poisoned_memory, randn, tensor
from tests.unit_tests.kernels.definition import expected, make_inputs, results
from tests.unit_tests.kernels.test_first_use import count_calls
from tests.unit_tests.kernels.triton.test_tuned import file  # noqa: F401

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
PORTABLE = tiles.default_tiling(90, BF16, 1000)
PINGPONG, COOPERATIVE = hopper_tiling(True), hopper_tiling(False)
on_hopper = pytest.mark.skipif(tiles.architecture(device()) != 90, reason="needs an sm90 GPU, or none")
both_schedules = pytest.mark.parametrize("tiling", [PINGPONG, COOPERATIVE], ids=["ping-pong", "cooperative"])
pytestmark = on_hopper


def store(tiling, dtype, hidden, width, load, gated=True):
    """As `moekit tune` would."""
    key = tuned.Key.on(device(), dtype, hidden, width, gated, load)
    tuned.path().write_text(tuned.as_text({key: tuned.Entry(tiling, PORTABLE)}))
    backends.forget_choices()


@pytest.fixture
def launches(monkeypatch):
    return count_calls(monkeypatch, gl, "launch")


def routed(sizes):
    """Two slots for each token, in a shuffled order, and at least one that is unused."""
    ids = [expert for expert, size in enumerate(sizes) for _ in range(size)] + [-1] * (2 - sum(sizes) % 2)
    return tensor(ids)[torch.randperm(len(ids))].view(-1, 2)


def run_op(tiling, sizes, hidden, width, dtype, per_expert=False, bias=False):
    ids = routed(sizes)
    store(tiling, dtype, hidden, width, choice.rows_per_expert(ids.numel(), len(sizes)))
    _, inputs = make_inputs(len(ids), hidden, width, len(sizes), bias=bias, dtype=dtype)
    passed = dict(inputs)
    if per_expert:  # the last expert lies lowest in memory, as in Megatron's buffers
        passed |= {name: list(inputs[name].flip(0))[::-1] for name in inputs if name not in ("x", "weights")}
    dy = randn(len(ids), hidden, dtype=dtype)
    with poisoned_memory():
        actual = results(expert_mlp(expert_ids=ids, **passed, backend="triton"), inputs, dy)
    assert_near(actual, expected(ids, inputs, dy), dtype)
    return actual


@both_schedules
@pytest.mark.parametrize(
    ("sizes", "dtype", "per_expert"),
    [((0, 65, 0, 129, 64), BF16, True), ((0, 400, 0), FP16, False), ((0, 0), BF16, False)],
    ids=["idle experts", "full skew", "no routes"],
)
def test_the_op_matches_float64(tiling, sizes, dtype, per_expert, launches):
    run_op(tiling, sizes, 80, 48, dtype, per_expert, bias=per_expert)
    assert len(launches) == 6


@pytest.mark.slow
@pytest.mark.any_version
@settings(max_examples=10)
@given(
    tiling=st.sampled_from([PINGPONG, COOPERATIVE]),
    sizes=st.lists(st.sampled_from([0, 1, 63, 64, 65, 128, 129, 300]), min_size=1, max_size=4),
    hidden=st.sampled_from([16, 64, 144, 464]),
    width=st.sampled_from([16, 80, 128, 272]),
    dtype=st.sampled_from([BF16, FP16]),
    per_expert=st.booleans(),
    bias=st.booleans(),
)
def test_any_shape_and_load(launches, **case):
    launches.clear()
    run_op(**case)
    assert len(launches) == 6


def test_the_bits_repeat_in_whatever_order_the_warp_groups_run():
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(run_op(PINGPONG, (300, 20), 32, 16, BF16))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_the_two_kinds_of_kernel_mix(launches):
    run_op(PORTABLE._replace(up=COOPERATIVE.up, dx=PINGPONG.dx, dw2=PINGPONG.dw2), (70, 130), 32, 16, BF16)
    assert len(launches) == 3


@both_schedules
def test_gradients_are_added_to_megatrons_buffers_in_place(tiling, launches, monkeypatch):
    ids = routed((300, 0, 40))
    store(tiling, BF16, 32, 16, 114)
    _, inputs = make_inputs(len(ids), 32, 16, 3, bias=False, dtype=BF16)
    dy = randn(len(ids), 32, dtype=BF16)
    exact = expected(ids, inputs, dy)
    lists, buffers = [], {}
    for name in ("weight1", "weight2"):
        buffers[name] = torch.full_like(inputs[name], 4096, dtype=FP32)  # which would swallow a sum in 16 bits
        lists.append([torch.nn.Parameter(each) for each in inputs[name].detach().flip(0)][::-1])
        for parameter, buffer in zip(lists[-1], list(buffers[name])[::-1], strict=True):
            parameter.main_grad, parameter.grad_added_to_main_grad = buffer, False
    copies = count_calls(monkeypatch, torch, "_foreach_copy_")
    options = Options("swiglu", "triton", into_main_grad=True)
    for _ in range(2):
        fused_experts(inputs["x"], ids, inputs["weights"], ExpertWeights(*lists), options).backward(dy)
    for name, buffer in buffers.items():
        assert_near(buffer.flip(0) - 4096, 2 * exact[name], BF16)
        assert (buffer[1] == 4096).all()
    assert (len(launches), len(copies)) == (12, 0)


def test_under_autocast_the_gradients_are_fp32(launches):
    ids = routed((100, 60))
    store(PINGPONG, BF16, 32, 16, 81)
    _, inputs = make_inputs(len(ids), 32, 16, 2)
    dy = randn(len(ids), 32)
    with torch.autocast(device().type, BF16):
        actual = results(expert_mlp(expert_ids=ids, **inputs, backend="triton"), inputs, dy)
    assert_near(actual, expected(ids, inputs, dy), BF16)
    assert not torch.equal(actual["weight1"], actual["weight1"].bfloat16().float())
    assert len(launches) == 6


def test_tokens_at_an_odd_address_and_a_nan_that_stays_in_its_token(launches):
    ids = routed((100, 60))
    store(PINGPONG, BF16, 32, 16, 81)
    _, inputs = make_inputs(len(ids), 32, 16, 2, dtype=BF16)
    exact = expected(ids, inputs, inputs["x"])["y"]
    x = torch.cat([randn(1, dtype=BF16), inputs["x"].detach().flatten()])[1:].view(len(ids), 32)
    x[0] = torch.nan
    with torch.no_grad():
        y = expert_mlp(expert_ids=ids, **inputs | {"x": x}, backend="triton")
    assert y[0].isnan().all()
    assert_near(y[1:], exact[1:], BF16)
    assert len(launches) == 2


ACTIVATIONS = [
    Activation("quick_gelu", True, clamp=0.75, offset=1.0, interleave=1),
    Activation("squared_relu", False, tanh_clamp=2.0),
    pytest.param(Activation("silu", True, None, 0.5, 1.0, 2.0, 64), marks=pytest.mark.exhaustive),
    *(
        pytest.param(each, marks=[pytest.mark.slow, pytest.mark.candidates])
        for each in (
            *(Activation(name, True) for name in ("gelu", "tanh_gelu", "relu")),
            *(Activation(name, False) for name in ("silu", "gelu", "quick_gelu")),
            *(Activation("silu", True, None, 0.5, 1.0, 2.0, run) for run in (4, 32, 128, 256)),
        )
    ),
]


@both_schedules
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: "-".join(map(str, each)))
def test_each_activation_with_biases_matches_the_twins(tiling, activation):
    width = 160 if (activation.interleave or 1) <= 32 else max(2 * activation.interleave, 192)
    for backward in (False, True):
        with poisoned_memory():
            check(ExpertsCase(BF16, 16, width, 2, activation, (True, True), backward=backward, tiling=tiling), device())


def _call(rows=100, **changes):
    experts = ExpertWeights(randn(2, 96, 32, dtype=BF16), randn(2, 32, 48, dtype=BF16))
    order = sort_in_torch(torch.zeros(rows, 2, dtype=torch.int64, device=device()), 2, 2 * rows)
    return Call(randn(rows, 32, dtype=BF16), randn(rows, 2), experts, order, Activation("silu", True))._replace(
        **changes
    )


def test_what_they_do_not_take_goes_to_the_portable_kernels():
    store(PINGPONG, BF16, 32, 48, 100)
    weight1, weight2, _, _ = _call().experts
    needs = Needs(True, True, [True] * 2, [True] * 2, False, False)
    assert choice.choose_tiling(_call(), needs._replace(into1=list(weight1.float()))) == PINGPONG

    shifted = randn(weight1.numel() + 1)[1:].view(weight1.shape)
    for call, wanted in [
        (_call(adapters=Adapters.of(*[weight1] * 4)), None),
        (_call(experts=ExpertWeights(weight1, weight2.mT.contiguous().mT)), None),
        (_call(activation=Activation("silu", True, interleave=3)), None),
        (_call(), needs._replace(into1=weight1)),
        (_call(), needs._replace(into1=shifted)),
        (_call(), Needs(False, False, [False] * 2, [True] * 2, False, False)),
    ]:
        assert choice.choose_tiling(call, wanted) == PORTABLE
    assert not choice.choose_tiling(_call(rows=1)).on_hopper()


def test_without_a_tiles_file_they_never_run(launches):
    ids, inputs = make_inputs(200, 32, 16, 2, dtype=BF16)
    expert_mlp(expert_ids=ids, **inputs, backend="triton").sum().backward()
    assert not launches


@pytest.mark.parametrize(
    ("tiling", "remark", "count"),
    [
        (PINGPONG, "Hopper kernels", 6),
        (
            PORTABLE._replace(up=PINGPONG.up, dw1=PINGPONG.dw1),
            "Hopper kernels for up, dw1, and portable ones for the rest",
            2,
        ),
        (PORTABLE, "portable kernels", 0),
    ],
)
def test_the_doctor_says_which_ran(tiling, remark, count, launches):
    store(tiling, BF16, 32, 16, 70)
    assert tuned_shapes.match_float64(device()) == f"bfloat16 32×16, 70 rows: {remark}"
    assert len(launches) == 2 * count  # once to compile them all, and once to run
