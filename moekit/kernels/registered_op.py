"""op.py's two passes as the torch ops `moekit::expert_mlp` and `moekit::expert_mlp_backward`, for tracers.

A schema has no tuples and no unions, so the arguments are spread out here, and gathered again at once. Exported
graphs hold these schemas, which therefore can only grow at the end, by arguments that have defaults.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moekit.kernels import eager, op
from moekit.kernels.activations import Activation
from moekit.kernels.operands import Call, ExpertWeights, Gradients, Needs
from moekit.kernels.permutation import Permutation

_EXPERTS = "Tensor[] weight1, Tensor[] weight2, Tensor[] bias1, Tensor[] bias2"
_ACTIVATION = "str activation, bool gated, float? clamp, float offset"
_REST_OF_ACTIVATION = "float? tanh_clamp=None, float? tanh_clamp_up=None, int? interleave=None"
_FORWARD = (
    f"(Tensor x, Tensor expert_ids, Tensor weights, {_EXPERTS}, {_ACTIVATION}, "
    f"str backend, SymInt num_rows, bool keep_z, bool into_main_grad, {_REST_OF_ACTIVATION}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_BACKWARD = (
    f"(Tensor dy, Tensor[] kept, {_EXPERTS}, {_ACTIVATION}, "
    f"str backend, bool[] wanted, bool[] wanted_weight1, bool[] wanted_weight2, {_REST_OF_ACTIVATION}) -> Tensor[]"
)


def forward(x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, settings: op.Settings) -> Tensor:
    """`op.forward`'s y. autograd.py gives it a gradient."""
    own = (settings.backend, settings.num_rows, settings.keep_z, settings.into_main_grad)
    return forward_op(x, expert_ids, weights, *_spread(experts, settings.activation, own))[0]


def forward_arguments(
    x: Tensor, expert_ids: Tensor, weights: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, ExpertWeights, op.Settings]:
    """The op's arguments as those of `op.forward`."""
    experts, activation, (backend, num_rows, keep_z, into_main_grad) = _gather(*rest)
    return x, expert_ids, weights, experts, op.Settings(activation, backend, num_rows, keep_z, into_main_grad)


def backward(call: Call, z: Tensor, dy: Tensor, needs: Needs, backend: str) -> Gradients:
    """As `op.backward`, for `needs` that neither add to buffers nor put anything off."""
    kept = [call.x, call.weights, z, *call.permutation]
    wanted = [needs.x, needs.weights, any(needs.weight1), any(needs.weight2), needs.bias1, needs.bias2]
    own = (backend, wanted, needs.weight1, needs.weight2)
    results = iter(backward_op(dy, kept, *_spread(call.experts, call.activation, own)))
    return Gradients(*(next(results) if want else None for want in wanted))


def _spread(experts: ExpertWeights, activation: Activation, own: tuple) -> tuple:
    """Both schemas end alike, but for four arguments that are each op's `own`."""
    key, gated, clamp, offset, *rest_of_activation = activation
    return *experts.as_lists(), key, gated, clamp, offset, *own, *rest_of_activation


def _gather(
    weight1: list[Tensor],
    weight2: list[Tensor],
    bias1: list[Tensor],
    bias2: list[Tensor],
    key: str,
    gated: bool,
    clamp: float | None,
    offset: float,
    *rest: Any,
) -> tuple[ExpertWeights, Activation, tuple]:
    """The opposite of `_spread`. torch leaves out the last arguments where they have their defaults."""
    own, rest_of_activation = rest[:4], rest[4:]
    activation = Activation(key, gated, clamp, offset, *rest_of_activation)
    return ExpertWeights.from_lists(weight1, weight2, bias1, bias2), activation, own


@eager.in_traced_graph()
def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    y, z, permutation = op.forward(*forward_arguments(*arguments))
    return y, z, *permutation


def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    x, expert_ids, _, experts, settings = forward_arguments(*arguments)
    z = x.new_empty(settings.num_rows if settings.keep_z else 0, len(experts.weight1[0]))
    shapes = (settings.num_rows, expert_ids.shape, len(experts.weight1))  # of a `Permutation`
    return x.new_empty(x.shape), z, *(x.new_empty(shape, dtype=torch.int32) for shape in shapes)


@eager.in_traced_graph()
def _backward(dy: Tensor, kept: list[Tensor], *rest: Any) -> list[Tensor]:
    x, weights, z, *permutation = kept
    experts, activation, (backend, wanted, wanted_weight1, wanted_weight2) = _gather(*rest)
    wanted_x, wanted_weights, _, _, wanted_bias1, wanted_bias2 = wanted
    needs = Needs(wanted_x, wanted_weights, wanted_weight1, wanted_weight2, wanted_bias1, wanted_bias2)
    call = Call(x, weights, experts, Permutation(*permutation), activation)
    return _only(wanted, op.backward(call, z, dy, needs, backend)[:-1])  # without the adapters'


def _backward_shapes(dy: Tensor, kept: list[Tensor], *rest: Any) -> list[Tensor]:
    x, weights, *_ = kept
    experts, _, (_, wanted, _, _) = _gather(*rest)
    stacks = [None if each is None else each[0].new_empty(len(each), *each[0].shape) for each in experts]
    return _only(wanted, [x.new_empty(x.shape), weights.new_empty(weights.shape), *stacks])


def _only(wanted: list[bool], gradients: Sequence[Any]) -> list[Tensor]:
    return [gradient for gradient, want in zip(gradients, wanted, strict=True) if want and gradient is not None]


forward_op = torch.library.custom_op("moekit::expert_mlp", _forward, mutates_args=(), schema=_FORWARD)
forward_op.register_fake(_forward_shapes)
backward_op = torch.library.custom_op("moekit::expert_mlp_backward", _backward, mutates_args=(), schema=_BACKWARD)
backward_op.register_fake(_backward_shapes)
