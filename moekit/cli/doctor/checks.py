"""What `moekit doctor` asks of a device. A check passes by returning."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.config import MoEConfig
from moekit.kernels import backends
from moekit.kernels.activations import Activation
from moekit.kernels.cases import Case, ExpertsCase, RoutingCase, RowsCase, SortingCase
from moekit.kernels.comparison import ROUNDING, compare
from moekit.kernels.fused import expert_mlp
from moekit.kernels.routing import TopKRule
from moekit.moe.layer import MoELayer

BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32


class NotRun(Exception):
    """The check cannot be made on this machine, for the reason in the message."""


def all_checks(device: torch.device) -> dict[str, Callable[[], None]]:
    """On a CPU the kernels are interpreted, which is slow, so the sizes are small."""
    hidden, width = (512, 384) if device.type == "cuda" else (48, 32)
    as_megatron = ExpertsCase(FP16, hidden, width + 16, 3, Activation("gelu", True), (True, True), True, main_grad=FP32)
    kernels: dict[str, list[Case]] = {
        "routing": [
            RoutingCase(BF16, 64, TopKRule(8)),
            RoutingCase(FP32, 160, TopKRule(6, True, 2.5, True, 8, 3, 2), True),
        ],
        "sort, pack and combine": [SortingCase(torch.int64), RowsCase(BF16, hidden, 4)],
        "bf16 experts": _both_ways(ExpertsCase(BF16, hidden, width, k=4)),
        "fp16 per-expert tensors, biases, main_grad": _both_ways(as_megatron),
        "fp32 experts": _both_ways(ExpertsCase(FP32, hidden, width, activation=Activation("squared_relu", False))),
        "odd sizes": _both_ways(ExpertsCase(BF16, 35, 17)),
    }
    checks: dict[str, Callable[[], None]] = {
        f"kernels: {name}": partial(_kernels_match_twins, cases, device) for name, cases in kernels.items()
    }
    for backend in ("triton", "grouped_mm", "cpu"):
        checks[f"{backend}: layer against float64"] = partial(_matches_float64, backend, device)
        checks[f"{backend}: same bits each time"] = partial(_repeats, backend, device)
    checks["auto: passes its check on first use"] = partial(_chooses_quietly, device)
    checks["triton: no host sync"] = partial(_never_waits, device)
    checks["triton: CUDA graph replay"] = partial(_replays, device)
    return checks


def _both_ways(case: ExpertsCase) -> list[Case]:
    return [case, case._replace(backward=True)]


def _require(backend: str, device: torch.device) -> None:
    """A machine is not at fault for a back end that "auto" would never choose on it."""
    obstacle = {"triton": backends.triton_obstacle, "grouped_mm": backends.too_old}.get(backend, lambda _: None)(device)
    if obstacle:
        raise NotRun(obstacle)


def _kernels_match_twins(cases: list[Case], device: torch.device) -> None:
    _require("triton", device)
    from moekit.kernels.triton.checks import check

    for case in cases:
        check(case, device)


def _matches_float64(backend: str, device: torch.device) -> None:
    layer, x = _problem(backend, device)
    exact = MoELayer(replace(layer.config, moe_grouped_gemm=False, backend="cpu", moe_router_dtype=None))
    exact.load_state_dict(layer.state_dict())
    # A token that rounding could send to another expert is left out, as padding.
    best = (x.double() @ layer.router.weight.detach().double().T).topk(layer.config.moe_router_topk + 1).values
    near_tie = best[:, -2] - best[:, -1] < 1e-3
    expected = _step(exact.to(device, torch.float64), x.double(), near_tie)
    compare("the layer", [each.double() for each in _step(layer, x, near_tie)], expected, ROUNDING[BF16])


def _repeats(backend: str, device: torch.device) -> None:
    layer, x = _problem(backend, device)
    first = _step(layer, x)
    for _ in range(20 if device.type == "cuda" else 1):  # a race need not show at once
        compare("the repeated step", _step(layer, x), first)


def _chooses_quietly(device: torch.device) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="moekit")
        _step(*_problem("auto", device))


def _never_waits(device: torch.device) -> None:
    layer, x = _warm_problem(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        _step(layer, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _replays(device: torch.device) -> None:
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
    _require(backend, device)
    tokens, hidden, width, experts = (4096, 1024, 256, 32) if device.type == "cuda" else (64, 48, 32, 6)
    config = MoEConfig(
        hidden_size=hidden,
        moe_ffn_hidden_size=width,
        num_moe_experts=experts,
        moe_router_topk=4,
        moe_router_dtype="fp32",
        moe_aux_loss_coeff=0.01,
        moe_z_loss_coeff=0.001,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        init_method_std=hidden**-0.5,
        backend=backend,
    )
    torch.manual_seed(0)
    return MoELayer(config).to(device, BF16), torch.randn(tokens, hidden).to(device, BF16)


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
