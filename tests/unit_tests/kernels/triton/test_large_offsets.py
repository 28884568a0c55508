"""Elements more than 2³¹ from their tensor's start. On a CPU, pages that are never touched cost nothing."""

import gc

import pytest
import torch

from moekit import expert_mlp
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.operands import Call, ExpertWeights
from moekit.kernels.experts.triton import down_backward, project, up
from moekit.kernels.experts.triton.plan import BAND, Plan
from moekit.kernels.experts.triton.tiles import default_tiling, hopper_tiling
from moekit.kernels.experts.triton.weight_gradient import Rows, bias_gradient, weight_gradient
from moekit.kernels.permute import permutation_triton
from moekit.kernels.permute.permutation import Permutation
from tests.ranks import device
from tests.tensors import assert_near, randn, tensor
from tests.unit_tests.kernels.definition import expected, make_inputs, results
from tests.unit_tests.kernels.triton.test_hopper import on_hopper

BF16, WIDTH = torch.bfloat16, 64
TILING = default_tiling(89, BF16, rows_per_expert=100)
FAR = 2**31 // WIDTH + 1  # a row, and also a token
both_kinds = pytest.mark.parametrize(
    "tiling", [TILING, pytest.param(hopper_tiling(True), marks=on_hopper)], ids=["portable", "Hopper"]
)


@pytest.fixture(autouse=True)
def _release():
    """The interpreter's reference cycles would keep 28 GiB mapped, and a later test's fork would then fail."""
    yield
    gc.collect()


def far_rows(last):
    """A tensor whose row FAR is `last` [1, n]."""
    whole = last.new_empty(FAR + 1, last.shape[1])
    whole[FAR:] = last
    return whole


def test_gather_from_row_299594_of_width_7168():
    source = torch.empty(299_595, 7168, dtype=BF16, device=device())
    source[-1] = 3
    assert permutation_triton.sum_rows(source, tensor([[299_594, 299_594]], dtype=torch.int32)).tolist() == [[6] * 7168]


def run_last_row(stretch, first, tiling):
    """The tiled kernels on one row, which is row `first` and token `first`. Expert 0 has the others, and no tiles."""
    torch.manual_seed(0)
    x, dy, weights = (
        stretch(randn(1, n, dtype=dtype)) for n, dtype in ((WIDTH, BF16), (WIDTH, BF16), (1, torch.float32))
    )
    experts = ExpertWeights(
        *(randn(2, *shape, dtype=BF16) / 4 for shape in ([WIDTH] * 2, [WIDTH] * 2, [WIDTH], [WIDTH]))
    )
    slots = stretch(tensor([[first]], dtype=torch.int32))
    order = Permutation(slots[:, 0], slots, tensor([first, first + 1], dtype=torch.int32))
    call = Call(x, weights, experts, order, Activation("silu", gated=False))
    table = tensor([[1, first, first + 1]] + [[1, 0, 0]] * (BAND.value - 1)).int()
    plan = Plan(order, tiling, table, tensor([0, 1]).int())

    z, scaled = up.up(call, plan, keep_z=True)
    found = {"z": z[-1].clone(), "scaled": scaled[-1].clone()}
    found["y"] = project.project(scaled, experts.weight2, False, experts.bias2, weights, plan)[-1].clone()
    last_slot = plan._replace(permutation=order._replace(slot_to_row=slots[-1:]))  # the others were never written
    dz, ds, scaled = down_backward.down_backward(call, z, dy, last_slot, needs_g=True)
    return found | {"dz": dz[-1].clone(), "ds": ds[-1].clone(), "scaled again": scaled[-1].clone()}


@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.mem_get_info()[1] < 30 * 2**30, reason="needs 30 GiB")
@both_kinds
def test_rows_and_tokens_past_the_limit(tiling):
    far = run_last_row(far_rows, FAR, tiling)
    near = run_last_row(lambda last: last, 0, tiling)
    torch.testing.assert_close(far, near, rtol=0, atol=0)


@both_kinds
def test_gradients_gather_tokens_past_the_limit(tiling):
    left, right = randn(1, WIDTH, dtype=BF16), randn(1, WIDTH, dtype=BF16)
    slots = tensor([[FAR]], dtype=torch.int32)
    plan = Plan(Permutation(slots[0], slots, torch.ones_like(slots[0])), tiling, slots, torch.zeros_like(slots[0]))
    gathered, out = Rows(far_rows(right), slots[0]), randn(1, WIDTH, WIDTH)
    weight_gradient(out, Rows(left), gathered, plan, accumulate=False)
    assert_near(out[0], left.double().T @ right.double())
    assert_near(bias_gradient(gathered, None, plan), right)


@both_kinds
def test_gradients_of_sorted_rows_past_the_limit(tiling):
    """Expert 0 has the rows before FAR, and is left out of the plan."""
    left, right = randn(1, WIDTH, dtype=BF16), randn(1, WIDTH, dtype=BF16)
    slots = far_rows(tensor([[0]], dtype=torch.int32))
    order = Permutation(slots[:, 0], slots[-1:], tensor([FAR, FAR + 1], dtype=torch.int32))
    only_the_last = Plan(order, tiling, slots, tensor([1], dtype=torch.int32))
    out = randn(2, WIDTH, WIDTH)
    weight_gradient(out, Rows(right, slots[:, 0]), Rows(far_rows(left)), only_the_last, accumulate=False)
    assert_near(out[1], right.double().T @ left.double())


@pytest.mark.parametrize("per_expert", [False, True])
@pytest.mark.parametrize("strides", [(2**30 + 16, 16, 1), (16, 2**27, 1), (1, 4, 2**28)], ids=str)
def test_weights_past_the_limit(strides, per_expert):
    ids, inputs = make_inputs(hidden=16, width=16, experts=3, bias=False, dtype=BF16)
    far = torch.empty_strided(inputs["weight1"].shape, strides, dtype=BF16, device=device())
    inputs["weight1"], dy = far.copy_(inputs["weight1"].detach()), randn(9, 16, dtype=BF16)
    passed = inputs | {"weight1": list(far)} if per_expert else inputs
    actual = results(expert_mlp(expert_ids=ids, **passed, backend="triton"), inputs, dy)
    assert_near(actual, expected(ids, inputs, dy), BF16)
