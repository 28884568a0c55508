"""Adapters inside the fused op, against the merged weights in float64."""

import pytest
import torch
import torch.nn.functional as F

from moekit.kernels.experts.low_rank import Adapters
from moekit.kernels.experts.op import Options, fused_experts
from moekit.kernels.experts.operands import ExpertWeights
from tests.tensors import assert_near, poisoned_memory, randn
from tests.unit_tests.kernels.definition import by_definition, make_inputs, results


def with_adapters(dtype, gated=True, rank=3, tokens=21, frozen=True):
    ids, inputs = make_inputs(tokens, 16, 12, 4, 2, gated, dtype=dtype)
    shapes = {"a1": (rank, 16), "b1": (12 * (1 + gated), rank), "a2": (rank, 12), "b2": (16, rank)}
    inputs |= {name: (randn(4, *shape, dtype=dtype) / 3).requires_grad_() for name, shape in shapes.items()}
    for name in ExpertWeights._fields:
        inputs[name].requires_grad_(not frozen)
    return ids.masked_fill(ids == 2, -1), inputs  # which leaves an expert idle


def fused(ids, backend, x, weights, a1, b1, a2, b2, **experts):
    options = Options(F.silu, backend, adapters=Adapters.of(a1, b1, a2, b2))
    return fused_experts(x, ids, weights, ExpertWeights(**experts), options)


def merged(ids, inputs, dy, gated=True):
    exact = {name: each.detach().double().requires_grad_(each.requires_grad) for name, each in inputs.items()}
    plain = {name: each for name, each in exact.items() if name[0] not in "ab" or name.startswith("bias")}
    plain |= {f"weight{n}": exact[f"weight{n}"] + exact[f"b{n}"] @ exact[f"a{n}"] for n in (1, 2)}
    return results(by_definition(ids, F.silu, gated, **plain), exact, dy)


@pytest.mark.parametrize("backend", ["cpu", "grouped_mm", "triton"])
@pytest.mark.parametrize(
    ("dtype", "gated", "frozen", "tokens"),
    [(torch.float32, True, True, 21), (torch.bfloat16, False, False, 90), (torch.float32, True, True, 0)],
    ids=str,
)
def test_output_and_gradients_match_float64(backend, dtype, gated, frozen, tokens):
    ids, inputs = with_adapters(dtype, gated, frozen=frozen, tokens=tokens)
    dy = randn(tokens, 16, dtype=dtype)
    with poisoned_memory():
        actual = results(fused(ids, backend, **inputs), inputs, dy)
    assert_near(actual, merged(ids, inputs, dy, gated), dtype)


def test_one_token_in_inference_has_its_adapters():
    _, inputs = with_adapters(torch.float32, tokens=1)
    ids = torch.tensor([[3, 1]], device=inputs["x"].device)
    with torch.no_grad():
        y = fused(ids, "auto", **inputs)
    assert_near(y, merged(ids, inputs, y)["y"])


def test_adapters_that_alone_need_gradients_get_them_under_autocast_and_compile():
    ids, inputs = with_adapters(torch.float32)
    inputs["x"].requires_grad_(False)
    inputs["weights"].requires_grad_(False)
    dy = randn(21, 16)
    with torch.autocast(dy.device.type, torch.bfloat16):
        y = torch.compile(fused, backend="aot_eager")(ids, "auto", **inputs)
    assert_near(results(y, inputs, dy), merged(ids, inputs, dy), torch.bfloat16)
