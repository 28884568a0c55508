"""The experts' op under autograd: what is kept for backward, and where each gradient goes.

A weight's gradient may go to autograd, or straight into Megatron's `main_grad`. Either may happen during backward or
after it: Megatron's overlap schedule first wants what earlier layers wait for, and the rest during an all-to-all.
With a `turn` it happens within backward, but in an autograd node of its own.
"""

from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from moekit.kernels import backends, eager, op, registered_op
from moekit.kernels.activations import function_of
from moekit.kernels.low_rank import Adapters
from moekit.kernels.main_grad import main_grads, mark_added
from moekit.kernels.operands import Call, ExpertWeights, Needs, as_stacked, dtype_of
from moekit.kernels.permutation import Permutation

PerTensor = list[Tensor | None]  # a gradient for each tensor in one of `ExpertWeights.as_lists`
_Z_MARK = "moekit_z"


def is_z(saved: Tensor) -> bool:
    """For a hook on the tensors that a plain call saves: whether this one is the first GEMM's output."""
    return _Z_MARK in vars(saved)


def run(x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, settings: op.Settings) -> Tensor:
    """`op.forward`'s y [T, H], with its gradient."""
    if eager.is_plain_inference(x):
        return op.forward(x, expert_ids, weights, experts, settings)[0]
    if eager.is_plain(x) or settings.backlog is not None:
        return _apply(x, expert_ids, weights, experts, settings)
    if settings.adapters or (settings.into_main_grad and torch.compiler.is_compiling()):
        apply = torch.compiler.disable(_apply, reason="the registered op has neither main_grad nor adapters")
        return apply(x, expert_ids, weights, experts, settings)
    return registered_op.forward(x, expert_ids, weights, experts, settings)


def _save(ctx: Any, call: Call, z: Tensor, settings: op.Settings, parameters: ExpertWeights) -> None:
    """The call's experts are the `parameters`, or have copies in place of their matrices."""
    lists = parameters.as_lists()
    saved = lists if call.experts is parameters else call.experts.as_lists()
    adapters = settings.adapters.tensors() if settings.adapters else ()
    ctx.save_for_backward(call.x, call.weights, z, *call.permutation, *chain(*saved), *adapters)
    ctx.lengths = list(map(len, saved))
    ctx.stacked = [isinstance(each, Tensor) for each in parameters]
    ctx.parameter_dtype = None if call.experts is parameters else dtype_of(parameters.weight1)
    ctx.settings = settings._replace(adapters=None) if adapters else settings
    ctx.function = function_of(settings.activation.key)  # keeps a user's function alive, and so its key valid
    # Saved tensors may come back without their flags and attributes.
    ctx.x_trains = call.x.requires_grad
    ctx.weights_train = call.weights.requires_grad
    ctx.experts_train = [list(map(attrgetter("requires_grad"), tensors)) for tensors in lists]
    ctx.matrices = lists[:2] if settings.into_main_grad or settings.backlog is not None else ([], [])


class _InputGradients(NamedTuple):
    x: Tensor | None
    weights: Tensor | None
    weight1: PerTensor
    weight2: PerTensor
    bias1: PerTensor
    bias2: PerTensor
    adapters: tuple[Tensor, ...]


def _backward(ctx: Any, dy: Tensor | None) -> _InputGradients:
    settings: op.Settings = ctx.settings
    if not settings.keep_z:
        raise RuntimeError("These experts were exported or traced with gradients off, and keep nothing for backward.")
    call, z = _restore(ctx)
    if dy is None:
        dy = torch.zeros_like(call.x)
    needs = _needs(ctx, call)
    has_side_effects = any(each is not None for each in (needs.into1, needs.into2, needs.later))  # an op may have none
    bypasses_op = has_side_effects or needs.adapters
    if bypasses_op and torch.is_grad_enabled():
        _refuse_second_derivative()
    backward = op.backward if bypasses_op or eager.is_plain_inference(dy) else registered_op.backward
    gradients = backward(call, z, dy, needs, settings.backend)

    trains1, trains2, trains_bias1, trains_bias2 = ctx.experts_train
    stacked1, stacked2, stacked_bias1, stacked_bias2 = ctx.stacked
    parameters1, parameters2 = ctx.matrices
    first = _WeightGradient("weight1", parameters1, trains1, stacked1, needs.into1 is not None, gradients.weight1)
    second = _WeightGradient("weight2", parameters2, trains2, stacked2, needs.into2 is not None, gradients.weight2)
    if settings.backlog is not None:
        settings.backlog.append(_Unfinished([first, second], needs.later or {}, {}))
    return _InputGradients(
        gradients.x if needs.x else None,
        gradients.weights if needs.weights else None,
        first.for_autograd() if settings.backlog is None else [],
        second.for_autograd() if settings.backlog is None else [],
        _split(gradients.bias1, trains_bias1, stacked_bias1),
        _split(gradients.bias2, trains_bias2, stacked_bias2),
        gradients.adapters.tensors() if gradients.adapters else (),
    )


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError("The fused experts have no second derivative. Use moe_grouped_gemm=False.")


def _restore(ctx: Any) -> tuple[Call, Tensor]:
    saved = iter(ctx.saved_tensors)
    x, weights, z = islice(saved, 3)
    permutation = Permutation(*islice(saved, len(Permutation._fields)))
    experts = ExpertWeights.from_lists(*(list(islice(saved, length)) for length in ctx.lengths))
    rest = list(saved)
    adapters = Adapters.of(*rest) if rest else None
    return Call(x, weights, experts, permutation, ctx.settings.activation, adapters), z


def _needs(ctx: Any, call: Call) -> Needs:
    num_experts = len(call.experts.weight1)
    weight1, weight2, bias1, bias2 = ctx.experts_train
    into1, into2 = map(main_grads, ctx.matrices) if ctx.settings.into_main_grad else (None, None)
    return Needs(
        x=ctx.x_trains,
        weights=ctx.weights_train,
        weight1=weight1 * (num_experts // len(weight1)),  # a stacked tensor's flag stands for every expert
        weight2=weight2 * (num_experts // len(weight2)),
        bias1=any(bias1),
        bias2=any(bias2),
        into1=into1,
        into2=into2,
        later=None if ctx.settings.backlog is None else {},
        parameter_dtype=ctx.parameter_dtype,
        adapters=call.adapters is not None,
    )


class _WeightGradient(NamedTuple):
    """That of `weight1` or `weight2`, as a back end left it."""

    name: str
    parameters: list[Tensor]  # only where the gradient goes round autograd
    trains: list[bool]
    is_stacked: bool
    in_main_grad: bool
    stack: Tensor | None

    def for_autograd(self) -> PerTensor:
        if self.in_main_grad:
            return list(mark_added(self.parameters))
        return _split(self.stack, self.trains, self.is_stacked)


class _Unfinished(NamedTuple):
    """An entry of a `Backlog`."""

    gradients: list[_WeightGradient]
    later: dict[str, Any]  # what the back end has put off
    borrowers: dict[str, PerTensor]  # the parts that other ranks computed, on copies of these experts

    def compute(self, gradient: _WeightGradient) -> PerTensor:
        if gradient.name in self.later:
            with torch.no_grad():
                gradient = gradient._replace(stack=self.later.pop(gradient.name)())
        own = gradient.for_autograd()
        parts = zip(own, self.borrowers.pop(gradient.name, [None] * len(own)), strict=True)
        return [mine if mine is None or theirs is None else mine + theirs for mine, theirs in parts]

    def __call__(self) -> None:
        """Give the gradients to the parameters through autograd, which runs their hooks."""
        for gradient in self.gradients:
            pairs = zip(gradient.parameters, self.compute(gradient), strict=True)
            if wanted := [(parameter, part) for parameter, part in pairs if part is not None]:
                parameters, parts = zip(*wanted, strict=True)
                torch.autograd.backward(parameters, parts)


class _LateGradients(torch.autograd.Function):
    """Stands between the matrices and the op, and finishes what the op's backward has left in `backlog`."""

    @staticmethod
    def forward(ctx: Any, backlog: op.Backlog, *matrices: Tensor) -> Tensor:
        ctx.backlog = backlog
        ctx.set_materialize_grads(False)
        return matrices[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        unfinished = ctx.backlog.pop()
        return None, *chain(*map(unfinished.compute, unfinished.gradients))


def _split(stack: Tensor | None, trains: list[bool], is_stacked: bool) -> PerTensor:
    """A stacked gradient in the form in which its parameter came."""
    if stack is None:
        return [None] * len(trains)
    parts = [stack] if is_stacked else stack.unbind()
    return [part if wanted else None for part, wanted in zip(parts, trains, strict=True)]


# A plain call reaches `_save` and `_backward` through this function.


def _apply(x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, settings: op.Settings) -> Tensor:
    weight1, weight2, bias1, bias2 = experts.as_lists()
    matrices = weight1 + weight2
    if settings.backlog is not None:
        # The matrices stay out of the graph, where hooks would take their gradients for complete. So something
        # else has to make backward come this way.
        matrices = [torch.empty(0, requires_grad=any(each.requires_grad for each in matrices))]
    elif settings.turn is not None and any(each.requires_grad for each in matrices):
        # One entry is enough. An older one is from a pass that did not ask for the matrices' gradients.
        settings = settings._replace(backlog=op.Backlog(maxlen=1))
        link = _LateGradients.apply(settings.backlog, *matrices)
        link.grad_fn._set_sequence_nr(settings.turn)
        matrices = [link]
    adapters = settings.adapters.tensors() if settings.adapters else ()
    return _FusedExperts.apply(experts, settings, expert_ids, x, weights, *matrices, *bias1, *bias2, *adapters)


def _cast_once(experts: ExpertWeights, x: Tensor, settings: op.Settings) -> ExpertWeights:
    """Under autocast on a GPU, backward reuses forward's copies of the matrices, as it does for torch's own layers."""
    if dtype_of(experts.weight1) == x.dtype or not backends.on_gpu(x) or settings.backend == "cpu":
        return experts
    return experts._replace(weight1=as_stacked(experts.weight1, x.dtype), weight2=as_stacked(experts.weight2, x.dtype))


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, experts: ExpertWeights, settings: op.Settings, ids: Tensor, x: Tensor, weights: Tensor, *_: Tensor
    ) -> Tensor:
        operands = _cast_once(experts, x, settings)
        y, z, permutation = op.forward(x, ids, weights, operands, settings)
        vars(z)[_Z_MARK] = True
        _save(ctx, Call(x, weights, operands, permutation, settings.activation), z, settings, experts)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        grads = _backward(ctx, dy)
        matrices = grads.weight1 + grads.weight2 if ctx.settings.backlog is None else [None]
        return None, None, None, grads.x, grads.weights, *matrices, *grads.bias1, *grads.bias2, *grads.adapters


# A traced call reaches them through the registered op.


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, weights, experts, settings = registered_op.forward_arguments(*inputs)
    _, z, *permutation = output
    ctx.mark_non_differentiable(z, *permutation)
    ctx.set_materialize_grads(False)  # or autograd would fill a tensor of Z's size with zeros
    _save(ctx, Call(x, weights, experts, Permutation(*permutation), settings.activation), z, settings, experts)


def _backward_for_op(ctx: Any, dy: Tensor | None, *unused: None) -> tuple[Any, ...]:
    dx, dweights, *experts, _ = _backward(ctx, dy)
    gradients = (dx, None, dweights, *experts)
    return *gradients, *(None for _ in ctx.needs_input_grad[len(gradients) :])


registered_op.forward_op.register_autograd(_backward_for_op, setup_context=_save_for_op)
registered_op.backward_op.register_autograd(_refuse_second_derivative)
