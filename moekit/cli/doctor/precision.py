"""Checks of the two places where a bf16 model keeps fp32: the router's logits, and `main_grad`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moekit.cli.doctor.problems import (
    BF16,
    FP32,
    compare_with_exact,
    draw_routing,
    exact_experts,
    exact_step,
    layer_config,
    token_count,
    without_fallbacks,
)
from moekit.kernels.comparison import Mismatch
from moekit.kernels.experts.op import Options, fused_experts
from moekit.kernels.experts.operands import ExpertWeights
from moekit.router.router import Router

# `main_grad` starts this many times as large as the gradient. A sum that was rounded to 16 bits would lose the latter.
_HEAD_START = 1000


@without_fallbacks()
def routes_in_fp32(device: torch.device) -> None:
    """With `moe_router_dtype="fp32"`: plain, and then with a bias and with padding that holds NaN."""
    config = replace(layer_config("auto", device), params_dtype=BF16)
    x = torch.randn(token_count(device), config.hidden_size).to(device, BF16)
    _compare_router(Router(config, device=device), x, padding=None)

    biased = Router(config, bias=True, device=device)
    assert biased.bias is not None
    nn.init.normal_(biased.bias)
    padding = torch.arange(len(x), device=device) % 5 == 0
    _compare_router(biased, x.masked_fill(padding[:, None], torch.nan), padding)


def _compare_router(router: Router, x: Tensor, padding: Tensor | None) -> None:
    real = slice(None) if padding is None else ~padding
    x = x.detach().requires_grad_()
    inputs = [x, *router.parameters()]
    exact_inputs = [each.detach().double().requires_grad_() for each in inputs]
    exact_x, *exact_parameters = exact_inputs
    exact_logits = nn.functional.linear(exact_x[real], *exact_parameters)

    logits = router.logits(x, padding)[real]
    with torch.no_grad():
        inference_logits = router.logits(x, padding)[real]
    compare_with_exact("the router's logits", [logits, inference_logits], [exact_logits.detach()] * 2, FP32)

    dlogits = torch.randn(logits.shape).to(logits)
    gradients = torch.autograd.grad(logits, inputs, dlogits)
    exact_gradients = torch.autograd.grad(exact_logits, exact_inputs, dlogits.double())
    compare_with_exact("the router's gradients", gradients, exact_gradients)


def adds_to_main_grad(backend: str, device: torch.device) -> None:
    """As in training under Megatron: bf16 tensors for each expert, whose gradients are added to fp32 buffers."""
    config = layer_config(backend, device)
    exact = exact_experts(config, device)
    x, dy = torch.randn(2, token_count(device), config.hidden_size).to(device, BF16)
    routing = draw_routing(len(x), config, device)
    expected = exact_step(exact, x, routing, dy)

    earlier1, earlier2 = (_earlier_gradients(gradient) for gradient in expected[-2:])
    weight1 = _as_under_ddp(exact.weight1, earlier1)
    weight2 = _as_under_ddp(exact.weight2, earlier2)
    x = x.detach().requires_grad_()
    weights = routing.weights.requires_grad_()
    options = Options("swiglu", backend, into_main_grad=True)
    y = fused_experts(x, routing.expert_ids, weights, ExpertWeights(weight1, weight2), options)
    dx, dweights, *_ = torch.autograd.grad(y, [x, weights, *weight1, *weight2], dy)

    added = [_main_grads(weight1) - earlier1, _main_grads(weight2) - earlier2]
    compare_with_exact("the step with main_grad", [y, dx, dweights, *added], expected)
    if not all(parameter.grad_added_to_main_grad for parameter in weight1 + weight2):
        raise Mismatch("a gradient that was added to main_grad is not marked as added")


def _earlier_gradients(like: Tensor) -> Tensor:
    """What other micro-batches have left in the buffers."""
    return (_HEAD_START * like.abs().max() * torch.rand_like(like)).float()


def _as_under_ddp(stack: Tensor, main_grads: Tensor) -> list[Any]:
    """A parameter for each expert. As in Megatron, they and their gradients lie in two buffers, the last one first."""
    parameters: list[Any] = []
    for weight, main_grad in zip(stack.detach().to(BF16).flip(0), main_grads.flip(0), strict=True):
        parameter: Any = nn.Parameter(weight)
        parameter.main_grad = main_grad
        parameter.grad_added_to_main_grad = False
        parameters.insert(0, parameter)
    return parameters


def _main_grads(parameters: list[Any]) -> Tensor:
    return torch.stack([parameter.main_grad for parameter in parameters]).double()
