"""The torch ops `moekit::route` and `moekit::route_backward`. A schema has no tuples, so a `TopKRule` is spread."""

from typing import Any

import torch
from torch import Tensor

from moekit.kernels import backends, eager
from moekit.kernels.activations import working_dtype
from moekit.kernels.routing import TopK, TopKGradients, TopKRule, by_autograd

_RESULTS = ", ".join(["Tensor"] * len(TopK._fields))
_SETTINGS = (
    "str backend, int k, bool pre_softmax, float scale, bool losses, int num_groups, int keep, int few, str score"
)


def choose_top_k(logits: Tensor, padding: Tensor | None, bias: Tensor | None, backend: str, rule: TopKRule) -> TopK:
    """`routing.route`, on a back end and with its gradient: `logits` [T, E], `padding` [T] and `bias` [E]."""
    if eager.is_transformed():
        with eager.outside_transforms(logits) as (plain,):
            chosen = TopK(*_route(plain, padding, bias, backend, *rule))
        return chosen._replace(**by_autograd(logits, chosen.ids, rule)._asdict())
    return TopK(*_route_op(logits, padding, bias, backend, *rule))


def _route(
    logits: Tensor, padding: Tensor | None, bias: Tensor | None, backend: str, *fields: Any
) -> tuple[Tensor, ...]:
    rule = TopKRule(*fields)
    with eager.without_autocast(logits):
        kernels = backends.for_routing(backend, logits, rule, padding is not None, bias is not None)
        return tuple(kernels.route(logits, padding, bias, rule))


def _route_backward(
    logits: Tensor, ids: Tensor, gradients: list[Any], padded: bool, biased: bool, backend: str, *fields: Any
) -> Tensor:
    rule = TopKRule(*fields)
    with eager.without_autocast(logits):
        kernels = backends.for_routing(backend, logits, rule, padded, biased)
        return kernels.route_backward(logits, ids, TopKGradients(*gradients), rule)


def _route_shapes(
    logits: Tensor, padding: Tensor | None, bias: Tensor | None, backend: str, *fields: Any
) -> tuple[Tensor, ...]:
    rule = TopKRule(*fields)
    count, experts = logits.shape
    ids = logits.new_empty(count, rule.k, dtype=torch.int64)
    weights = ids.new_empty(ids.shape, dtype=working_dtype(logits.dtype))
    counts = ids.new_empty(experts)
    if not rule.losses:
        return tuple(TopK.without_losses(ids, weights, counts))
    return ids, weights, counts, ids.new_empty(experts), weights.new_empty(experts), weights.new_empty(())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, padding, bias, ctx.backend, *fields = inputs
    ctx.set_materialize_grads(False)  # a loss that is switched off then costs nothing
    ctx.save_for_backward(logits, TopK(*output).ids)
    ctx.padded = padding is not None
    ctx.biased = bias is not None
    ctx.rule = TopKRule(*fields)


def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    logits, ids = ctx.saved_tensors
    given = TopK(*grads)
    dweights = ids.new_zeros(ids.shape, dtype=working_dtype(logits.dtype)) if given.weights is None else given.weights
    gradients = [dweights, given.prob_sums, given.square_sum] if ctx.rule.losses else [dweights, None, None]
    if torch.is_grad_enabled() and logits.requires_grad and not torch.compiler.is_compiling():  # create_graph=True
        pairs = zip(by_autograd(logits, ids, ctx.rule), gradients, strict=True)
        outputs, used = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        (dlogits,) = torch.autograd.grad(outputs, logits, used, create_graph=True)  # type: ignore[arg-type]
        return dlogits, *(None for _ in ctx.needs_input_grad[1:])
    backward = _route_backward if eager.is_plain_inference(logits) else _route_backward_op
    dlogits = backward(logits, ids, gradients, ctx.padded, ctx.biased, ctx.backend, *ctx.rule)
    return dlogits, *(None for _ in ctx.needs_input_grad[1:])


_route_op = eager.DifferentiableOp(
    "moekit::route",
    _route,
    fake=_route_shapes,
    save=_save,
    backward=_backward,
    schema=f"(Tensor logits, Tensor? padding, Tensor? bias, {_SETTINGS}) -> ({_RESULTS})",
)
_route_backward_op = torch.library.custom_op(
    "moekit::route_backward",
    _route_backward,
    mutates_args=(),
    schema=f"(Tensor logits, Tensor ids, Tensor?[] gradients, bool padded, bool biased, {_SETTINGS}) -> Tensor",
)
_route_backward_op.register_fake(lambda logits, *_: logits.new_empty(logits.shape))
