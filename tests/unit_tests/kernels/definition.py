"""Inputs for `expert_mlp`, and what it should make of them, in float64."""

import torch
import torch.nn.functional as F

from tests.ranks import device
from tests.tensors import randn


def make_inputs(tokens=9, hidden=8, width=8, experts=4, k=2, gated=True, bias=True, dtype=torch.float32):
    z_width = width * (1 + gated)
    inputs = {
        "x": randn(tokens, hidden, dtype=dtype),
        "weights": randn(tokens, k),
        "weight1": randn(experts, z_width, hidden, dtype=dtype) / hidden**0.5,
        "weight2": randn(experts, hidden, width, dtype=dtype) / width**0.5,
    }
    if bias:
        inputs |= {"bias1": randn(experts, z_width, dtype=dtype), "bias2": randn(experts, hidden, dtype=dtype)}
    ids = torch.randint(-1, experts, (tokens, k)).to(device())
    return ids, {name: each.requires_grad_() for name, each in inputs.items()}


def by_definition(ids, function, gated, x, weights, weight1, weight2, bias1=None, bias2=None):
    """Every token through every expert, with no sorting or grouping."""
    z = torch.einsum("th,ezh->tez", x, weight1) + (0 if bias1 is None else bias1)
    a = function(z.chunk(2, -1)[0]) * z.chunk(2, -1)[1] if gated else function(z)
    outputs = torch.einsum("tef,ehf->teh", a, weight2) + (0 if bias2 is None else bias2)
    chosen = ids[:, :, None] == torch.arange(len(weight1), device=ids.device)
    return torch.einsum("te,teh->th", (weights[:, :, None] * chosen).sum(1), outputs)


def results(y, inputs, dy):
    wanted = {name: each for name, each in inputs.items() if each.requires_grad}
    return {"y": y, **dict(zip(wanted, torch.autograd.grad(y, list(wanted.values()), dy.to(y.dtype)), strict=True))}


def expected(ids, inputs, dy, function=F.silu, gated=True):
    exact = {name: each.detach().double().requires_grad_(each.requires_grad) for name, each in inputs.items()}
    return results(by_definition(ids, function, gated, **exact), exact, dy)
