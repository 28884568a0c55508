"""Checks of a whole layer on one device."""

from dataclasses import replace

import torch
from torch import Tensor

from moekit.cli.doctor.problems import BF16, NotRun, compare_with_exact, layer_config, token_count, without_fallbacks
from moekit.kernels.comparison import ROUNDING, compare
from moekit.kernels.experts.op import expert_mlp
from moekit.moe.layer import MoELayer


def matches_float64(backend: str, device: torch.device) -> None:
    layer, x = _problem(backend, device)
    exact = MoELayer(replace(layer.config, moe_grouped_gemm=False, backend="cpu", moe_router_dtype=None))
    exact.load_state_dict(layer.state_dict())
    # A token that rounding could send to another expert is left out, as padding.
    best = (x.double() @ layer.router.weight.detach().double().T).topk(layer.config.moe_router_topk + 1).values
    near_tie = best[:, -2] - best[:, -1] < 1e-3
    expected = _step(exact.to(device, torch.float64), x.double(), near_tie)
    compare_with_exact("the layer", _step(layer, x, near_tie), expected)


def repeats(backend: str, device: torch.device) -> None:
    layer, x = _problem(backend, device)
    first = _step(layer, x)
    for _ in range(20 if device.type == "cuda" else 1):  # a race need not show at once
        compare("the repeated step", _step(layer, x), first)


def chooses_quietly(device: torch.device) -> None:
    with without_fallbacks():
        _step(*_problem("auto", device))


def never_waits(device: torch.device) -> None:
    layer, x = _warm_problem(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        _step(layer, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def replays(device: torch.device) -> None:
    """The replay gets other tokens than the capture, so it fails if any routing was baked in."""
    layer, x = _warm_problem(device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = _step(layer, x)
    x.copy_(x.roll(1, dims=1))
    graph.replay()
    replayed = [each.clone() for each in results]
    compare("the replay", replayed, _step(layer, x), ROUNDING[BF16])  # cuBLAS may choose otherwise in a capture


def _warm_problem(device: torch.device) -> tuple[MoELayer, Tensor]:
    if device.type != "cuda":
        raise NotRun("needs a GPU")
    layer, x = _problem("triton", device)
    stream = torch.cuda.Stream()  # as torch asks of the step before a capture
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _step(layer, x)
    torch.cuda.synchronize()
    return layer, x


def _problem(backend: str, device: torch.device) -> tuple[MoELayer, Tensor]:
    config = layer_config(backend, device)
    return MoELayer(config).to(device, BF16), torch.randn(token_count(device), config.hidden_size).to(device, BF16)


def _step(layer: MoELayer, x: Tensor, padding: Tensor | None = None) -> list[Tensor]:
    """The output, then the gradients of the input and of each parameter.

    It takes the experts' tensors both stacked and one by one, as Megatron has them.
    """
    x = x.detach().requires_grad_()
    weight1 = list(layer.experts.weight1)
    weight2 = list(layer.experts.weight2)
    ids, weights = layer.router.route(x, padding)
    y = layer(x, padding) + expert_mlp(x, ids, weights, weight1, weight2, backend=layer.config.backend)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], x.detach().flip(0))]
