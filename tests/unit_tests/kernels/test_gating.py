"""An fp32 router with 16-bit operands. Without a GPU, a product of fp32 copies stands in for torch's mixed GEMM."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from moekit.kernels.route import gating
from moekit.kernels.route.gating import gating_linear as linear
from tests.ranks import device
from tests.tensors import assert_near, randn, tensor


@pytest.fixture
def products(monkeypatch):
    """The operands' dtype in each mixed GEMM."""
    seen = []
    multiply = torch.mm

    def mm(left, right, out_dtype):
        seen.append(left.dtype)
        assert (right.dtype, out_dtype) == (left.dtype, torch.float32)
        return multiply(left, right, out_dtype=out_dtype) if left.is_cuda else multiply(left.float(), right.float())

    monkeypatch.setattr(torch, "mm", mm)
    if device().type == "cpu":
        monkeypatch.setattr(gating, "has_mixed_gemm", lambda x: True)
    return seen


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 2), (torch.float16, 1), (torch.float32, 0)], ids=str)
def test_logits_and_gradients_match_float64(products, dtype, count):
    inputs = [randn(*shape, dtype=dtype, grad=True) for shape in ((7, 40), (6, 40), (6,))]
    x, weight, bias = exact = [each.detach().double().requires_grad_() for each in inputs]
    padding = tensor([False] * 6 + [True])
    inputs[0].data[6] = torch.nan
    grad = randn(7, 6)
    logits = linear(*inputs, padding, torch.float32)
    expected = x.masked_fill(padding[:, None], 0) @ weight.T + bias
    assert_near(logits, expected)
    grad[6] = 0  # as the top-k gives for padding
    for ours, theirs in zip(
        torch.autograd.grad(logits, inputs, grad), torch.autograd.grad(expected, exact, grad.double()), strict=True
    ):
        assert_near(ours, theirs, dtype)
    assert products == [dtype] * count


def test_a_gradient_keeps_what_bf16_would_round_away(products):
    x = torch.ones(2, 1, dtype=torch.bfloat16, device=device(), requires_grad=True)
    weight = torch.ones_like(x, requires_grad=True)
    small = 2**-14  # which TF32 would lose too
    linear(x, weight, None, None, torch.float32).backward(tensor([[1 + small, -1], [-1, 1 - small]]))
    assert x.grad.flatten().tolist() == weight.grad.flatten().tolist() == [small, -small]


@pytest.mark.slow
def test_the_compiler_keeps_both_parts_of_a_gradient():
    grad = randn(5, 6)
    grad[0, 0] = torch.nan
    nearest, rest = torch.compile(gating.split, fullgraph=True)(grad).float().chunk(2, 1)
    torch.testing.assert_close(nearest + rest, grad, rtol=2**-16, atol=0, equal_nan=True)


def test_torch_takes_these_arguments_on_a_gpu():
    with FakeTensorMode():
        x, weight = (torch.empty(rows, 16, dtype=torch.bfloat16, device="cuda") for rows in (5, 3))
        logits = gating.mixed_linear(x, weight)
        parts = gating.split(logits)
        results = [logits, gating.input_gradient(parts, weight), gating.weight_gradient(parts, x)]
    found = [(each.dtype, *each.shape) for each in results]
    assert found == [(torch.float32, 5, 3), (torch.bfloat16, 5, 16), (torch.bfloat16, 3, 16)]
