"""The torch ops `moekit::expert_mlp` and `moekit::expert_mlp_backward`, and what ties them together.

An op's schema has no unions, so each of the experts' four tensors travels as a list: empty for no bias,
one stacked tensor, or one tensor per expert. `pack` and `_unpack` convert.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from moekit.kernels import backends
from moekit.kernels.activations import Activation, function_of
from moekit.kernels.eager import without_autocast
from moekit.kernels.main_grad import main_grads, mark_added
from moekit.kernels.operands import Call, ExpertWeights, Gradients, Needs, PerExpert
from moekit.kernels.permutation import Permutation

_STACKED_DIMS = (3, 3, 2, 2)  # of weight1, weight2, bias1 and bias2


def pack(tensors: PerExpert | None) -> list[Tensor]:
    if tensors is None:
        return []
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _unpack(*lists: list[Tensor]) -> ExpertWeights:
    fields: list[Any] = [
        None if not tensors else tensors[0] if tensors[0].ndim == stacked else tensors
        for tensors, stacked in zip(lists, _STACKED_DIMS, strict=True)
    ]
    return ExpertWeights(*fields)


def forward(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    weight1: list[Tensor],
    weight2: list[Tensor],
    bias1: list[Tensor],
    bias2: list[Tensor],
    activation: str,
    gated: bool,
    clamp: float | None,
    offset: float,
    backend: str,
    num_rows: int,
    keep_z: bool,
    into_main_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns y, then what backward needs: Z and the permutation, which are the same from every back end."""
    experts = _unpack(weight1, weight2, bias1, bias2)
    num_experts = len(experts.weight1)
    check_ids(expert_ids, num_experts, num_rows)
    permutation = backends.for_sorting(backend, expert_ids).sort_slots(expert_ids, num_experts, num_rows)
    call = Call(x, weights, experts, permutation, Activation(activation, gated, clamp, offset))
    with without_autocast(x):
        y, z = backends.for_experts(backend, call, keep_z).forward(call, keep_z)
    return y, z, *permutation


forward_op = torch.library.custom_op("moekit::expert_mlp", forward, mutates_args=())


@torch.library.custom_op("moekit::expert_mlp_backward", mutates_args=())
def backward_op(
    dy: Tensor,
    kept: list[Tensor],
    weight1: list[Tensor],
    weight2: list[Tensor],
    bias1: list[Tensor],
    bias2: list[Tensor],
    activation: str,
    gated: bool,
    clamp: float | None,
    offset: float,
    backend: str,
    wanted: list[bool],
    wanted_weight1: list[bool],
    wanted_weight2: list[bool],
) -> list[Tensor]:
    """Returns those of the six `Gradients` that are `wanted`. The two other lists have a flag per expert.

    `kept` is x, the routing weights, and the forward op's results after y.
    """
    needs = Needs(wanted[0], wanted[1], wanted_weight1, wanted_weight2, wanted[4], wanted[5])
    gradients = gradients_of(
        dy, kept, [weight1, weight2, bias1, bias2], needs, activation, gated, clamp, offset, backend
    )
    return [gradient for gradient, want in zip(gradients, wanted, strict=True) if want and gradient is not None]


def gradients_of(dy: Tensor, kept: list[Tensor], lists: list[list[Tensor]], needs: Needs, *options: Any) -> Gradients:
    (x, weights, z, *permutation), (*activation, backend) = kept, options
    call = Call(x, weights, _unpack(*lists), Permutation(*permutation), Activation(*activation))
    with without_autocast(x), torch.no_grad():
        return backends.for_experts(backend, call, True, needs).backward(call, z, dy, needs)


@forward_op.register_fake
def _forward_shapes(x: Tensor, expert_ids: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    weight1, (num_rows, keep_z) = _unpack(*rest[:4]).weight1, rest[-3:-1]
    indices = (x.new_empty(shape, dtype=torch.int32) for shape in (num_rows, expert_ids.shape, len(weight1)))
    return x.new_empty(x.shape), x.new_empty(num_rows if keep_z else 0, len(weight1[0])), *indices


@backward_op.register_fake
def _backward_shapes(dy: Tensor, kept: list[Tensor], *rest: Any) -> list[Tensor]:
    experts, wanted = _unpack(*rest[:4]), rest[-3]
    stacks = [None if each is None else each[0].new_empty(len(each), *each[0].shape) for each in experts]
    gradients = [*(each.new_empty(each.shape) for each in kept[:2]), *stacks]
    return [gradient for gradient, want in zip(gradients, wanted, strict=True) if want and gradient is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (x, _, weights), lists, options, into_main_grad = inputs[:3], inputs[3:7], inputs[7:12], inputs[-1]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill a tensor of Z's size with zeros
    ctx.save_for_backward(x, weights, *output[1:], *(tensor for tensors in lists for tensor in tensors))
    ctx.lengths = [6, *map(len, lists)]
    ctx.options = options  # the fields of an `Activation`, and the back end
    ctx.function = function_of(options[0])  # keeps a user's function alive, and so its key valid
    ctx.owners = lists[:2] if into_main_grad else []  # saved tensors may come back without their attributes


def _backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Any, ...]:
    remaining = iter(ctx.saved_tensors)
    kept, *lists = [[next(remaining) for _ in range(length)] for length in ctx.lengths]
    flags = [list(each) for each in ctx.needs_input_grad[3:7]]  # one per tensor of each list
    wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2], *map(any, flags)]
    wanted1, wanted2 = (each * (len(kept[-1]) // len(each)) for each in flags[:2])
    dy = torch.zeros_like(kept[0]) if dy is None else dy

    into = [main_grads(parameters) for parameters in ctx.owners]
    if any(into):  # this changes tensors that are no arguments of the op, so it goes round it
        if torch.is_grad_enabled():
            raise NotImplementedError("The fused experts have no second derivative. Use moe_grouped_gemm=False.")
        needs = Needs(wanted[0], wanted[1], wanted1, wanted2, wanted[4], wanted[5], into[0], into[1])
        results = iter(compress(gradients_of(dy, kept, lists, needs, *ctx.options), wanted))
    else:
        results = iter(backward_op(dy, kept, *lists, *ctx.options, wanted, wanted1, wanted2))
    dx, dweights, *stacks = [next(results) if want else None for want in wanted]
    parts = list(map(split_like, stacks, lists, flags))
    for index, buffers in enumerate(into):
        if buffers:
            parts[index] = list(mark_added(ctx.owners[index]))
    return dx, None, dweights, *parts, *[None] * 8


def split_like(stack: Tensor | None, tensors: list[Tensor], flags: list[bool]) -> list[Tensor | None]:
    """A stacked gradient in the form in which its parameter came."""
    if stack is None:
        return [None] * len(tensors)
    parts = [stack] if stack.ndim == tensors[0].ndim else stack.unbind()
    return [part if flag else None for part, flag in zip(parts, flags, strict=True)]


forward_op.register_autograd(_backward, setup_context=_save)


def check_ids(expert_ids: Tensor, num_experts: int, num_rows: int) -> None:
    if not expert_ids.numel():
        return
    low, high = expert_ids.aminmax()
    rule = f"expert_ids must be -1 or between 0 and {num_experts - 1}"
    if not expert_ids.is_cpu:
        torch._assert_async((low >= -1) & (high < num_experts), rule)  # reading the answer would wait for the device
    elif int(low) < -1 or int(high) >= num_experts:
        raise ValueError(f"{rule}, but one is {int(low if low < -1 else high)}.")
    if num_rows < expert_ids.numel():
        torch._assert_async((expert_ids >= 0).sum() <= num_rows, "num_routes is less than the number of ids in use")
