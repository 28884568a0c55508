"""The checks of a small layer and its parts, most of them against float64."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.profiler import profile

from moekit.config import DispatchOptions, MoEConfig
from moekit.distributed.placement import ExpertPlacement
from moekit.kernels import backends
from moekit.kernels.comparison import ROUNDING, Mismatch, compare
from moekit.kernels.experts.op import Options, expert_mlp, fused_experts
from moekit.kernels.experts.operands import ExpertWeights
from moekit.kernels.permute.permutation import sort_slots
from moekit.kernels.permute.tree import sum_tree
from moekit.moe.experts import GroupedMLP, SequentialMLP
from moekit.moe.layer import MoELayer
from moekit.moe.routed import LocalExperts, RoutedExperts
from moekit.router.router import Router, Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher

BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32
# `main_grad` starts this many times as large as the gradient. A sum that was rounded to 16 bits would lose the latter.
_HEAD_START = 1000


class NotRun(Exception):
    """The check cannot be made on this machine, for the reason in the message."""


def require(backend: str, device: torch.device) -> None:
    """A machine is not at fault for a back end that "auto" would never choose on it."""
    why_not = {"triton": backends.why_no_triton, "grouped_mm": backends.too_old}.get(backend)
    if why_not and (reason := why_not(device)):
        raise NotRun(reason)


@contextmanager
def _without_fallbacks() -> Iterator[None]:
    """After a kernel fails its check on first use, "auto" warns and goes round it. Here that is a failure."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="moekit")
        # A bad file of tiles is no fault of a kernel.
        warnings.filterwarnings("default", module="moekit.kernels.experts.triton.tuned")
        yield


def _token_count(device: torch.device) -> int:
    return 4096 if device.type == "cuda" else 64


def _layer_config(backend: str, device: torch.device, **changes: Any) -> MoEConfig:
    """It also seeds torch, so every process draws the same weights and tokens after it."""
    require(backend, device)
    torch.manual_seed(0)
    hidden, width, experts = (1024, 256, 32) if device.type == "cuda" else (48, 32, 6)
    return MoEConfig(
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
        **changes,
    )


def _draw_routing(tokens: int, config: MoEConfig, device: torch.device) -> Routing:
    """Nobody chooses the last expert, and every fifth token has an unused slot."""
    weights, ids = torch.rand(tokens, config.num_moe_experts - 1).topk(config.moe_router_topk)
    ids[::5, -1] = -1
    weights[::5, -1] = 0
    return Routing(ids.to(device), weights.to(device))


def _exact_experts(config: MoEConfig, device: torch.device) -> SequentialMLP:
    """The plain loop in float64, with weights that bf16 holds exactly."""
    return SequentialMLP(replace(config, params_dtype=BF16)).to(device, torch.float64)


def _exact_step(experts: SequentialMLP, x: Tensor, routing: Routing, dy: Tensor) -> list[Tensor]:
    """The output, then the gradients of `x`, the routing weights, `weight1` and `weight2`."""
    x = x.detach().double().requires_grad_()
    weights = routing.weights.detach().double().requires_grad_()
    y = experts(x, routing.expert_ids, weights)
    return [y.detach(), *torch.autograd.grad(y, [x, weights, experts.weight1, experts.weight2], dy.double())]


def compare_with_exact(name: str, actual: Sequence[Tensor], exact: Sequence[Tensor], dtype: torch.dtype = BF16) -> None:
    """The results may differ from those of float64 by the rounding of `dtype`."""
    compare(name, [each.detach().double() for each in actual], exact, ROUNDING[dtype])


# The whole layer, on one device.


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


def is_batch_invariant(backend: str, device: torch.device) -> None:
    """Through every part that `batch_invariant_mode` covers: a training batch against parts of it in a rollout."""
    layer, x = _problem(
        backend,
        device,
        batch_invariant_mode=True,
        moe_shared_expert_intermediate_size=96,
        moe_shared_expert_gate=True,
        moe_latent_size=32,
        moe_use_norm_before_up_proj=True,
    )
    whole = [each.detach() for each in (layer(x), *layer.router.route(x))]
    layer.eval()
    for size in (1, 7, 100, 1000) if device.type == "cuda" else (1,):
        chosen = torch.randperm(len(x))[:size]
        with torch.no_grad():
            part = [layer(x[chosen]), *layer.router.route(x[chosen])]
        compare(f"a batch of {size}", part, [each[chosen] for each in whole])


def is_ep_invariant(backend: str, device: torch.device) -> None:
    """The device takes each rank's part in turn, and then adds the parts as the tokens' own rank would."""
    config = _layer_config(backend, device, moe_ep_invariant_combine=True)
    x = torch.randn(_token_count(device), config.hidden_size).to(device, BF16)
    ids, weights = _draw_routing(len(x), config, device)

    def part(rank: int, ep_size: int) -> Tensor:
        torch.manual_seed(0)
        experts = GroupedMLP(config, ep_rank=rank, ep_size=ep_size).to(device, BF16)
        return experts(x, experts.placement.expert_to_local(ids), weights).detach()

    whole = part(0, 1)
    for ep_size in (2, 8, 32) if device.type == "cuda" else (2,):
        parts = torch.cat([part(rank, ep_size) for rank in range(ep_size)])
        _, slot_to_row, rank_ends = sort_slots(torch.arange(ep_size, device=device).repeat(len(x), 1), ep_size, backend)
        compare(f"the sum at EP={ep_size}", sum_tree(parts, slot_to_row, rank_ends, BF16, backend), whole)


def chooses_quietly(device: torch.device) -> None:
    with _without_fallbacks():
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


def _problem(backend: str, device: torch.device, **changes: Any) -> tuple[MoELayer, Tensor]:
    config = _layer_config(backend, device, **changes)
    return MoELayer(config).to(device, BF16), torch.randn(_token_count(device), config.hidden_size).to(device, BF16)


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


# The two places where a bf16 model keeps fp32: the router's logits, and `main_grad`.


@_without_fallbacks()
def routes_in_fp32(device: torch.device) -> None:
    """With `moe_router_dtype="fp32"`: plain, and then with a bias and with padding that holds NaN."""
    config = _layer_config("auto", device, params_dtype=BF16)
    x = torch.randn(_token_count(device), config.hidden_size).to(device, BF16)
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
    config = _layer_config(backend, device)
    exact = _exact_experts(config, device)
    x, dy = torch.randn(2, _token_count(device), config.hidden_size).to(device, BF16)
    routing = _draw_routing(len(x), config, device)
    expected = _exact_step(exact, x, routing, dy)

    # What other micro-batches have left in the buffers.
    earlier1, earlier2 = ((_HEAD_START * each.abs().max() * torch.rand_like(each)).float() for each in expected[-2:])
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


# The all-to-all dispatcher.


def exchanges_rows(device: torch.device) -> None:
    """On every rank of the default process group. Each works out all tokens' results alone, and checks its share."""
    group = dist.group.WORLD
    assert group is not None
    config = _layer_config("auto", device)
    exact = _exact_experts(config, device)
    all_x, all_dy = torch.randn(2, _token_count(device), config.hidden_size).to(device, BF16)
    all_routing = _draw_routing(len(all_x), config, device)
    *by_token, exact_dweight1, exact_dweight2 = _exact_step(exact, all_x, all_routing, all_dy)

    placement = ExpertPlacement.over(config.num_moe_experts, group)
    own_tokens = _share_of_tokens(len(all_x), group)
    own_experts = list(placement.local_experts)
    expected = [*(each[own_tokens] for each in by_token), exact_dweight1[own_experts], exact_dweight2[own_experts]]

    experts = GroupedMLP(config, ep_rank=placement.ep_rank, ep_size=placement.ep_size).to(device, BF16)
    experts.load_state_dict({name: stack[own_experts] for name, stack in exact.state_dict().items()})
    x = all_x[own_tokens].clone().requires_grad_()
    weights = all_routing.weights[own_tokens].clone().requires_grad_()
    routing = Routing(all_routing.expert_ids[own_tokens].clone(), weights)
    routed = RoutedExperts(placement, group, DispatchOptions())
    routed.dispatcher = all_to_all_dispatcher(placement, group)
    with _without_fallbacks(), _requiring_collectives():
        y = routed(x, routing, LocalExperts(experts, experts))
        gradients = torch.autograd.grad(y, [x, weights, experts.weight1, experts.weight2], all_dy[own_tokens])
    compare_with_exact("the exchange", [y, *gradients], expected)


def _share_of_tokens(count: int, group: dist.ProcessGroup) -> slice:
    """The shares differ in size, so that to confuse what is sent with what is received cannot go unnoticed."""
    start, stop = (count * rank**2 // group.size() ** 2 for rank in (group.rank(), group.rank() + 1))
    return slice(start, stop)


def all_to_all_dispatcher(placement: ExpertPlacement, group: dist.ProcessGroup) -> AllToAllDispatcher:
    """A rank that is alone would skip the collectives. Here they are the point, so it keeps its group."""
    dispatcher = AllToAllDispatcher(placement, group)
    dispatcher.group = group
    dispatcher.count_exchange.group = group
    return dispatcher


@contextmanager
def _requiring_collectives() -> Iterator[None]:
    """The counts must be gathered, and rows must go out and back, in forward and again in backward."""
    with profile() as profiler:  # unlike a dispatch mode, it leaves the layer on its usual path
        yield
    calls = Counter(event.name for event in profiler.function_events)
    gathers = calls["c10d::_allgather_base_"]
    exchanges = calls["c10d::alltoall_base_"]
    if gathers < 1 or exchanges < 4:
        raise Mismatch(f"{gathers} all-gathers and {exchanges} all-to-alls ran, where at least 1 and 4 are needed")
