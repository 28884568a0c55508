"""The torch ops `moekit::route` and `moekit::route_backward`. An op's schema has no tuples, so a `Rule` is spread."""

from typing import Any

import torch
from torch import Tensor

from moekit.kernels import backends, eager
from moekit.kernels.activations import working_dtype
from moekit.kernels.routing import Routed, RoutedGradients, Rule

_ROUTED = ", ".join(["Tensor"] * len(Routed._fields))
_OPTIONS = (
    "str backend, int k, bool pre_softmax, float scale, bool losses, int num_groups, int keep, int few, str score"
)


def route(logits: Tensor, padding: Tensor | None, bias: Tensor | None, backend: str, rule: Rule) -> Routed:
    return Routed(*eager.call(route_op, _route, logits, padding, bias, backend, *rule))


def _route(
    logits: Tensor, padding: Tensor | None, bias: Tensor | None, backend: str, *fields: Any
) -> tuple[Tensor, ...]:
    """Returns the fields of a `Routed`."""
    rule = Rule(*fields)
    with eager.without_autocast(logits):
        return tuple(
            backends.for_routing(backend, logits, rule, padding is not None, bias is not None).route(
                logits, padding, bias, rule
            )
        )


route_op = torch.library.custom_op(
    "moekit::route",
    _route,
    mutates_args=(),
    schema=f"(Tensor logits, Tensor? padding, Tensor? bias, {_OPTIONS}) -> ({_ROUTED})",
)


@torch.library.custom_op(
    "moekit::route_backward",
    mutates_args=(),
    schema=f"(Tensor logits, Tensor ids, Tensor?[] gradients, bool padded, bool biased, {_OPTIONS}) -> Tensor",
)
def route_backward_op(
    logits: Tensor, ids: Tensor, gradients: list[Any], padded: bool, biased: bool, backend: str, *fields: Any
) -> Tensor:
    rule = Rule(*fields)
    with eager.without_autocast(logits):
        kernels = backends.for_routing(backend, logits, rule, padded, biased)
        return kernels.route_backward(logits, ids, RoutedGradients(*gradients), rule)


@route_op.register_fake
def _route_shapes(
    logits: Tensor, padding: Tensor | None, bias: Tensor | None, backend: str, *fields: Any
) -> tuple[Tensor, ...]:
    rule, (count, experts) = Rule(*fields), logits.shape
    ids = logits.new_empty(count, rule.k, dtype=torch.int64)
    weights, counts = ids.new_empty(ids.shape, dtype=working_dtype(logits.dtype)), ids.new_empty(experts)
    if not rule.losses:
        return tuple(Routed.without_losses(ids, weights, counts))
    return ids, weights, counts, ids.new_empty(experts), weights.new_empty(experts), weights.new_empty(())


route_backward_op.register_fake(lambda logits, *_: logits.new_empty(logits.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, padding, bias, *options = inputs
    ctx.set_materialize_grads(False)  # a loss that is switched off then costs nothing
    ctx.save_for_backward(logits, output[0])
    ctx.options = (padding is not None, bias is not None, *options)


def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    (logits, ids), wanted = ctx.saved_tensors, Routed(*grads)
    dweights = ids.new_zeros(ids.shape, dtype=working_dtype(logits.dtype)) if wanted.weights is None else wanted.weights
    has_losses = Rule(*ctx.options[3:]).losses
    gradients = [dweights, wanted.prob_sums, wanted.square_sum] if has_losses else [dweights, None, None]
    return route_backward_op(logits, ids, gradients, *ctx.options), *[None] * len(ctx.options)


route_op.register_autograd(_backward, setup_context=_save)
