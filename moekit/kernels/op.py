"""The torch ops `moekit::expert_mlp` and `moekit::expert_mlp_backward`, and what ties them together.

An op's schema has no unions, so each of the experts' four tensors travels as a list: empty for no bias,
one stacked tensor, or one tensor per expert. `pack` and `_unpack` convert.
"""

from typing import Any

import torch
from torch import Tensor

from moekit.kernels import cpu, grouped_mm
from moekit.kernels.activations import Activation, function_of
from moekit.kernels.operands import Call, ExpertWeights, Needs, PerExpert
from moekit.kernels.permutation import Permutation, sort_slots

_BACKENDS = {"cpu": cpu, "grouped_mm": grouped_mm}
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


@torch.library.custom_op("moekit::expert_mlp", mutates_args=())
def forward_op(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    weight1: list[Tensor],
    weight2: list[Tensor],
    bias1: list[Tensor],
    bias2: list[Tensor],
    activation: str,
    gated: bool,
    backend: str,
    num_rows: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns y, then what backward needs: Z and the permutation's two tensors."""
    experts = _unpack(weight1, weight2, bias1, bias2)
    _check_ids(expert_ids, len(experts.weight1))
    permutation = sort_slots(expert_ids, len(experts.weight1)).truncated(num_rows)
    with torch.autocast(x.device.type, enabled=False):
        y, z = _BACKENDS[backend].forward(Call(x, weights, experts, permutation, Activation(activation, gated)))
    return y, z, permutation.row_to_slot, permutation.group_ends


@torch.library.custom_op("moekit::expert_mlp_backward", mutates_args=())
def backward_op(
    dy: Tensor,
    x: Tensor,
    weights: Tensor,
    z: Tensor,
    row_to_slot: Tensor,
    group_ends: Tensor,
    weight1: list[Tensor],
    weight2: list[Tensor],
    bias1: list[Tensor],
    bias2: list[Tensor],
    activation: str,
    gated: bool,
    backend: str,
    wanted: list[bool],
    wanted_weight1: list[bool],
    wanted_weight2: list[bool],
) -> list[Tensor]:
    """Returns those of the six `Gradients` that are `wanted`. The two other lists have a flag per expert."""
    permutation = Permutation(row_to_slot, group_ends, *weights.shape)
    call = Call(x, weights, _unpack(weight1, weight2, bias1, bias2), permutation, Activation(activation, gated))
    needs = Needs(wanted[0], wanted[1], wanted_weight1, wanted_weight2, wanted[4], wanted[5])
    with torch.autocast(x.device.type, enabled=False):
        gradients = _BACKENDS[backend].backward(call, z, dy, needs)
    return [gradient for gradient, want in zip(gradients, wanted, strict=True) if want]


@forward_op.register_fake
def _forward_shapes(x: Tensor, expert_ids: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    weight1, num_rows = _unpack(*rest[:4]).weight1, rest[-1]
    return (
        x.new_empty(x.shape),
        x.new_empty(num_rows, len(weight1[0])),
        x.new_empty(num_rows, dtype=torch.int64),
        x.new_empty(len(weight1), dtype=torch.int32),
    )


@backward_op.register_fake
def _backward_shapes(dy: Tensor, x: Tensor, weights: Tensor, *rest: Any) -> list[Tensor]:
    experts, wanted = _unpack(*rest[3:7]), rest[-3]
    stacks = [None if each is None else each[0].new_empty(len(each), *each[0].shape) for each in experts]
    gradients = [x.new_empty(x.shape), weights.new_empty(weights.shape), *stacks]
    return [gradient for gradient, want in zip(gradients, wanted, strict=True) if want and gradient is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, weights, *lists, activation, gated, backend, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill a tensor of Z's size with zeros
    ctx.save_for_backward(x, weights, *output[1:], *(tensor for tensors in lists for tensor in tensors))
    ctx.lengths = [len(tensors) for tensors in lists]
    ctx.options = (activation, gated, backend)
    ctx.function = function_of(activation)  # keeps a user's function alive, and so its key valid


def _backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Any, ...]:
    x, weights, z, row_to_slot, group_ends, *parameters = ctx.saved_tensors
    remaining = iter(parameters)
    lists = [[next(remaining) for _ in range(length)] for length in ctx.lengths]
    flags = [list(each) for each in ctx.needs_input_grad[3:7]]  # one per tensor of each list
    wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2], *map(any, flags)]
    per_expert = [each * (len(group_ends) // len(each)) for each in flags[:2]]

    dy = torch.zeros_like(x) if dy is None else dy
    results = iter(backward_op(dy, x, weights, z, row_to_slot, group_ends, *lists, *ctx.options, wanted, *per_expert))
    dx, dweights, *stacks = [next(results) if want else None for want in wanted]
    return dx, None, dweights, *map(_split_like, stacks, lists, flags), None, None, None, None


def _split_like(stack: Tensor | None, tensors: list[Tensor], flags: list[bool]) -> list[Tensor | None]:
    """A stacked gradient in the form in which its parameter came."""
    if stack is None:
        return [None] * len(tensors)
    parts = [stack] if stack.ndim == tensors[0].ndim else stack.unbind()
    return [part if flag else None for part, flag in zip(parts, flags, strict=True)]


forward_op.register_autograd(_backward, setup_context=_save)


def _check_ids(expert_ids: Tensor, num_experts: int) -> None:
    valid = (expert_ids >= -1) & (expert_ids < num_experts)
    rule = f"expert_ids must be -1 or between 0 and {num_experts - 1}"
    if not expert_ids.is_cpu:
        torch._assert_async(valid.all(), rule)  # reading the answer would wait for the device
    elif not valid.all():
        raise ValueError(f"{rule}, but one is {expert_ids[~valid][0].item()}.")
