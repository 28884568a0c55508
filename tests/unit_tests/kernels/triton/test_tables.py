"""The kept tables of where per-expert tensors are, and the kept stand-in for their gradients."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moekit.kernels import backends
from moekit.kernels.experts import op
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.op import Options, fused_experts
from moekit.kernels.experts.operands import Call, ExpertWeights
from moekit.kernels.experts.triton import stack
from moekit.kernels.permute.permutation import sort_in_torch
from tests.ranks import device
from tests.tensors import assert_near, randn
from tests.unit_tests.kernels.definition import expected, make_inputs
from tests.unit_tests.kernels.test_first_use import count_calls


class Experts:
    """Parameters as Megatron's DDP leaves them."""

    def __init__(self, with_main_grad=True):
        self.ids, self.inputs = make_inputs(experts=3, bias=False)
        self.dy = randn(9, 8)
        self.before_backward = lambda: None
        self.lists = [[torch.nn.Parameter(each.detach().clone()) for each in self.inputs[name]] for name in NAMES]
        for parameter in [*self.lists[0], *self.lists[1]] * with_main_grad:
            parameter.main_grad = torch.zeros_like(parameter)
            parameter.grad_added_to_main_grad = False

    def step(self):
        x, weights = self.inputs["x"], self.inputs["weights"]
        y = fused_experts(
            x, self.ids, weights, ExpertWeights(*self.lists), Options("swiglu", "triton", into_main_grad=True)
        )
        self.before_backward()
        y.backward(self.dy.to(y.dtype))
        return y

    def check(self, dtype=torch.float32, field="main_grad"):
        actual = {"y": self.step()}
        for name, parameters in zip(NAMES, self.lists, strict=True):
            self.inputs[name] = torch.stack(parameters)
            actual[name] = torch.stack([getattr(each, field) for each in parameters])
            for each in parameters:
                getattr(each, field).zero_()
        exact = expected(self.ids, self.inputs, self.dy)
        assert_near(actual, {name: exact[name] for name in actual}, dtype)
        return actual


NAMES = ("weight1", "weight2")


@pytest.fixture
def tables(monkeypatch):
    """Each table that a kernel is given. They are kept alive, so two uploads are two objects."""
    found, table_of = [], stack.table_of
    monkeypatch.setattr(stack, "table_of", lambda tensors: found.append(table_of(tensors)) or found[-1])
    return found


def count_uploads(tables):
    return len({id(table) for table, *_ in tables})


def test_a_table_is_uploaded_once_and_again_when_a_tensor_has_moved(tables):
    experts = Experts()
    experts.check()
    experts.check()
    assert count_uploads(tables) == 4

    weight = experts.lists[0][1]
    left_behind = [weight.data.fill_(torch.nan), weight.main_grad]
    weight.data = randn(*weight.shape)
    weight.main_grad = torch.zeros_like(weight)
    experts.check()
    assert count_uploads(tables) == 6
    assert not left_behind[1].any()


def test_a_weight_that_changes_its_strides_in_place_is_noticed():
    experts = Experts()
    experts.check()
    weight = experts.lists[1][2]
    weight.data = weight.data.T
    experts.check()


def test_a_weight_that_moves_between_forward_and_backward_is_noticed():
    experts = Experts()
    weight = experts.lists[1][0]

    def move():
        old = weight.data
        weight.data = old.clone()
        old.fill_(torch.nan)

    experts.check()
    experts.before_backward = move
    experts.check()


def test_a_weight_that_changes_its_shape_or_dtype_in_place_is_refused():
    experts = Experts()
    experts.check()
    weight = experts.lists[0][2]
    whole = weight.data
    for changed, message in ((whole[:-1], "must be"), (whole.view(torch.float16)[:, :8], "float16")):
        weight.data = changed
        with pytest.raises(ValueError, match=message):
            experts.step()


def test_a_permutation_that_is_refilled_in_place_gets_a_new_plan():
    """As one that a replayed CUDA graph returns."""
    ids, inputs = make_inputs(experts=3, bias=False)
    x, weights, weight1, weight2 = (each.detach() for each in inputs.values())
    order = sort_in_torch(torch.zeros_like(ids), 3, ids.numel())
    call = Call(x, weights, ExpertWeights(weight1, weight2), order, Activation("silu", True))
    op.forward(call, "triton", keep_z=True)
    for kept, new in zip(order, sort_in_torch(ids, 3, ids.numel()), strict=True):
        kept.copy_(new)
    assert_near(op.forward(call, "triton", keep_z=True)[0], expected(ids, inputs, randn(9, 8))["y"])


def test_a_traced_graph_keeps_no_table(tables):
    with FlopCounterMode(display=False):
        Experts(with_main_grad=False).step()
    assert count_uploads(tables) == len(tables) == 4


def test_the_stand_in_gradient_is_kept_until_it_is_written_to():
    first, second, third = (Experts() for _ in range(3))
    first.step()
    second.step()
    assert first.lists[0][0].grad.data_ptr() == second.lists[0][1].grad.data_ptr()
    first.lists[0][0].grad.add_(1)
    third.step()
    assert not third.lists[0][0].grad.any()


@pytest.mark.parametrize("with_main_grad", [False, True])
def test_autocast_casts_each_matrix_once_and_gradients_stay_in_fp32(monkeypatch, with_main_grad):
    monkeypatch.setattr(backends, "on_gpu", lambda device: True)
    casts = count_calls(monkeypatch, torch, "_foreach_copy_")
    with torch.autocast(device().type, torch.bfloat16):
        gradient = Experts(with_main_grad).check(torch.bfloat16, "main_grad" if with_main_grad else "grad")["weight1"]
    assert len(casts) == 2
    assert not torch.equal(gradient, gradient.bfloat16().float())
