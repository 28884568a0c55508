"""`expert_mlp`: check the arguments, and call the op."""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.config import BACKENDS, check_choice
from moekit.kernels import autograd, backends, eager, op
from moekit.kernels.activations import NAMED, Activation, Elementwise, RowFunction, key_of
from moekit.kernels.cpu import decode
from moekit.kernels.ids import as_int64, is_integer
from moekit.kernels.low_rank import Adapters
from moekit.kernels.operands import ExpertWeights, PerExpert, shape_of_one

_MAX_ROUTES = 2**31 - 1  # the groups' ends are int32, as torch's grouped GEMM takes them


def expert_mlp(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    weight1: PerExpert,
    weight2: PerExpert,
    bias1: PerExpert | None = None,
    bias2: PerExpert | None = None,
    activation: str | Elementwise = "swiglu",
    backend: str = "auto",
) -> Tensor:
    """Run each token through its experts' MLPs, and return the weighted sum [T, H].

    Only `x` and the first GEMM's output are kept for backward. Each weight and bias is one stacked
    tensor or a sequence of per-expert tensors.

    Args:
        x: [T, H] tokens.
        expert_ids: [T, k] in any integer dtype. -1 marks an unused slot, whose weight is never read.
        weights: [T, k] routing weights, in any float dtype.
        weight1: [E, 2F, H], gate rows then up rows, or [E, F, H] without a gate.
        weight2: [E, H, F].
        bias1: [E, 2F] or [E, F].
        bias2: [E, H].
        activation: "swiglu", "geglu", "quick_geglu", "tanh_geglu", "silu", "gelu", "quick_gelu", "tanh_gelu", "relu",
            "squared_relu", or any deterministic elementwise function, which is gated if `weight1` has 2F rows.
        backend: "triton", "cpu", "grouped_mm", or "auto" to choose by device.
    """
    experts = ExpertWeights(weight1, weight2, bias1, bias2)
    return fused_experts(x, expert_ids, weights, experts, Options(activation, backend))


class Options(NamedTuple):
    activation: str | Elementwise
    backend: str
    clamp: float | None = None  # these five are those of an `Activation`
    offset: float = 0.0
    tanh_clamp: float | None = None
    tanh_clamp_up: float | None = None
    interleave: int | None = None
    into_main_grad: bool = False  # and these four those of the op's `Settings`
    backlog: op.Backlog | None = None
    adapters: Adapters | None = None
    turn: int | None = None


def fused_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    options: Options,
    num_routes: int | None = None,
) -> Tensor:
    """`expert_mlp` for a caller who may know `num_routes`, a bound on the number of ids that are not -1.

    Z then has that many rows instead of T·k, which matters after a dispatch, where most slots are unused.
    """
    if eager.is_transformed():  # in forward mode, the op would answer with a tangent of zero
        raise NotImplementedError(
            "The fused experts have no forward-mode derivative, and no rule for torch.func. Use moe_grouped_gemm=False."
        )
    _check_routing(x, expert_ids, weights)
    if expert_ids.dtype not in (torch.int32, torch.int64):  # which the kernels read as they are
        expert_ids = as_int64(expert_ids)
    x, autocast = autocast_input(x)
    gated = _check_experts(x, experts, autocast)
    activation = _activation(x, experts, gated, options)
    check_choice("backend", options.backend, BACKENDS)
    adapters = options.adapters and Adapters.of(*(each.to(x.dtype) for each in options.adapters.tensors()))
    if eager.is_plain_inference(x) and x.shape[0] == 1 and backends.is_on_host(options.backend, x) and not adapters:
        (ids,) = expert_ids.tolist()
        if min(ids) >= 0 and max(ids) < len(experts.weight1):
            with eager.without_autocast(x):
                return decode.forward(x, ids, weights, experts, activation)

    settings = op.Settings(
        activation,
        options.backend,
        num_rows=expert_ids.numel() if num_routes is None else num_routes,
        keep_z=torch.is_grad_enabled(),
        into_main_grad=options.into_main_grad,
        backlog=options.backlog if torch.is_grad_enabled() else None,
        adapters=adapters,
        turn=options.turn,
    )
    return autograd.run(x, expert_ids, weights, experts, settings)


def _activation(x: Tensor, experts: ExpertWeights, gated: bool, options: Options) -> Activation:
    function = options.activation
    if isinstance(function, RowFunction):
        return Activation(key_of(function, x, (len(experts.weight1[0]), experts.weight2[0].shape[1])), gated=False)
    if isinstance(function, str):
        check_choice("activation", function, tuple(NAMED))
        if NAMED[function][1] != gated:
            raise ValueError(
                f"activation={function!r} needs weight1 to have {'F' if gated else '2F'} rows per expert, "
                f"but it has {len(experts.weight1[0])} and F is {experts.weight2[0].shape[1]}."
            )
        function = NAMED[function][0]
    tanh_clamps = (options.tanh_clamp, options.tanh_clamp_up)
    return Activation(key_of(function, x), gated, options.clamp, options.offset, *tanh_clamps, options.interleave)


def autocast_input(x: Tensor) -> tuple[Tensor, bool]:
    """`x` in the dtype in which a GEMM would take it, and whether autocast chose that dtype."""
    if eager.autocast_is_on(x) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type)), True
    return x, False


def _check_routing(x: Tensor, expert_ids: Tensor, weights: Tensor) -> None:
    if x.ndim != 2 or expert_ids.ndim != 2 or expert_ids.shape[0] != x.shape[0] or weights.shape != expert_ids.shape:
        shapes = f"{list(x.shape)}, {list(expert_ids.shape)} and {list(weights.shape)}"
        raise ValueError(f"x, expert_ids and weights must be [T, H], [T, k] and [T, k], but are {shapes}.")
    if expert_ids.shape[1] < 1 or (not torch.compiler.is_exporting() and expert_ids.numel() > _MAX_ROUTES):
        raise ValueError(f"expert_ids is {list(expert_ids.shape)}, but needs k >= 1 and T·k < 2**31.")
    if not is_integer(expert_ids):
        raise ValueError(f"expert_ids must be integers, but are {expert_ids.dtype}.")
    if not (x.is_floating_point() and weights.is_floating_point()):
        raise ValueError(f"x and weights must be floating point, but are {x.dtype} and {weights.dtype}.")
    if not x.device == expert_ids.device == weights.device:
        devices = f"{x.device}, {expert_ids.device} and {weights.device}"
        raise ValueError(f"x, expert_ids and weights must be on one device, but are on {devices}.")


def _check_experts(x: Tensor, experts: ExpertWeights, autocast: bool) -> bool:
    """Check the experts' tensors against `x` and each other, and return whether they are gated."""
    for name, matrices in (("weight1", experts.weight1), ("weight2", experts.weight2)):
        if not len(matrices) or len(shape_of_one(matrices)) != 2:
            raise ValueError(f"{name} must hold one matrix per expert: a 3-D tensor or a sequence of 2-D ones.")
    num_experts = len(experts.weight1)
    hidden = x.shape[1]
    width = shape_of_one(experts.weight2)[1]
    gated = shape_of_one(experts.weight1)[0] == 2 * width
    z_width = 2 * width if gated else width
    shapes = ((z_width, hidden), (hidden, width), (z_width,), (hidden,))

    for name, tensors, shape in zip(experts._fields, experts, shapes, strict=True):
        if tensors is None:
            continue
        if len(tensors) != num_experts:
            raise ValueError(f"{name} holds {len(tensors)} experts, but weight1 holds {num_experts}.")
        for found, dtype, device in _kinds(tensors):
            if found != shape:
                raise ValueError(
                    f"With H={hidden} and F={width}, each expert's {name} must be {list(shape)}, "
                    f"but one is {list(found)}."
                )
            if device != x.device or (dtype != x.dtype and not autocast):
                raise ValueError(f"{name} is {dtype} on {device}, but the input is {x.dtype} on {x.device}.")
    return gated


def _kinds(tensors: PerExpert) -> Iterable[tuple[torch.Size, torch.dtype, torch.device]]:
    """The shape, dtype and device of each expert's tensor. Where they are all alike, only once."""
    if isinstance(tensors, Tensor):
        return [(tensors.shape[1:], tensors.dtype, tensors.device)]
    if torch.compiler.is_compiling():
        return [(each.shape, each.dtype, each.device) for each in tensors]
    kinds = list(map(attrgetter("shape", "dtype", "device"), tensors))
    return kinds[:1] if kinds.count(kinds[0]) == len(kinds) else kinds
