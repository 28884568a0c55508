"""Where the experts' weight gradients go, and when.

They go to autograd, or straight into `main_grad`, the fp32 buffer that Megatron's DDP gives each parameter. That
spares a gradient as large as the experts, its rounding to 16 bits, and a pass over both.

They are computed with the op's backward, or later, so that they can run while an all-to-all is in flight: either after
backward, from a `DeferredWgrad`, or within backward, in an autograd node that has its own place in the order.
A micro-batch that is computed in chunks has one such node for them all, and one GEMM for each gradient.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit import torch_internals
from moekit.kernels import eager
from moekit.kernels.experts.operands import ComputeWgrad, Factors, PerExpert

PerTensor = list[Tensor | None]  # a gradient for a stacked parameter, or one for each expert's
DeferredWgrad = deque[Any]  # an `Unfinished` for each backward pass so far, oldest first

_zeros: dict[tuple, Tensor] = {}  # one for each kind of parameter, shared by all layers
_OWNER = "moekit_parameter"


def stand_for(parameter: Tensor, values: Tensor) -> Tensor:
    """Returns `values` [E, ...], which the op is given in the place of `parameter`, and which share its `main_grad`."""
    vars(values)[_OWNER] = parameter
    return values


def owner_of(tensor: Tensor) -> Any:
    return getattr(tensor, _OWNER, tensor)


def _owners(parameters: list[Tensor]) -> list[Any]:
    """Only a stacked tensor can stand for another."""
    return [owner_of(parameters[0])] if len(parameters) == 1 else parameters


def main_grads(parameters: list[Tensor]) -> PerExpert | None:
    """The buffers, in the form of the parameters, or None if the gradients have to go through autograd.

    There may be hundreds of parameters, so the loops over them are `map`s, which run in C.
    """
    owners = _owners(parameters)
    try:
        buffers = list(map(attrgetter("main_grad"), owners))
        dtypes = set(map(attrgetter("dtype"), buffers))
    except AttributeError:  # a buffer is missing, or None
        return None
    is_under_ddp = all(map(hasattr, owners, repeat("grad_added_to_main_grad")))
    # Megatron-FSDP has a protocol of its own, in which the buffer may have to be overwritten.
    if not is_under_ddp or any(map(hasattr, owners, repeat("__fsdp_param__"))):
        return None
    if len(dtypes) > 1 or not all(map(Tensor.is_contiguous, buffers)):
        return None
    if not all(map(attrgetter("requires_grad"), owners)):
        return None
    return buffers[0] if buffers[0].ndim == 3 else buffers


def mark_added(parameters: list[Any]) -> list[Any]:
    """Tell DDP not to add these parameters' gradients, and return stand-ins for them.

    DDP's hook starts the reduction, and insists on a gradient. All experts share one tensor of zeros for that.
    """
    for parameter in _owners(parameters):
        parameter.grad_added_to_main_grad = True
    # Autograd adopts a tensor without a copy only if nothing else refers to it, so each gets an alias of its own.
    return list(map(Tensor.detach, repeat(_zeros_like(parameters[0]), len(parameters))))


def _zeros_like(parameter: Tensor) -> Tensor:
    """Kept from call to call, until something writes to it. One for all of a layer's experts is too large to keep."""
    if parameter.ndim == 3 or not eager.is_plain(parameter.data) or eager.may_be_captured(parameter.device):
        return torch.zeros_like(parameter)
    kind = (parameter.shape, parameter.stride(), parameter.dtype, parameter.device)
    if kind not in _zeros or torch_internals.was_written_to(_zeros[kind]):
        _zeros[kind] = torch.zeros_like(parameter)
    return _zeros[kind]


class Destination(NamedTuple):
    """One of the experts' weights or biases, in the form in which it came."""

    parameters: list[Tensor]  # only where the gradient goes round autograd
    trains: list[bool]
    is_stacked: bool
    in_main_grad: bool

    def for_autograd(self, stack: Tensor | None) -> PerTensor:
        """From the gradient as a back end left it."""
        if self.in_main_grad:
            return mark_added(self.parameters)
        if stack is None:
            return [None] * len(self.trains)
        parts = [stack] if self.is_stacked else stack.unbind()
        return [part if wanted else None for part, wanted in zip(parts, self.trains, strict=True)]


class Unfinished:
    """An entry of a `DeferredWgrad`: a micro-batch's gradients in one backward pass. Calling it finishes them."""

    def __init__(self, key: object, weights: dict[str, Destination]) -> None:
        self.key = key
        self.weights = weights
        self.later: dict[str, list[tuple[ComputeWgrad, Factors]]] = defaultdict(list)  # by weight, and then by chunk
        self.from_replicas: dict[str, PerTensor] = {}  # the parts that other ranks computed

    def compute(self, name: str) -> PerTensor:
        stack = None
        if name in self.later:
            # The largest chunk's function has tiles that suit many rows.
            compute = max(self.later[name], key=lambda each: len(each[1].rows))[0]
            chunks = [factors for _, factors in self.later.pop(name)]
            with torch.no_grad(), eager.without_autocast(chunks[0].rows):
                stack = compute(chunks)
        own = self.weights[name].for_autograd(stack)
        parts = zip(own, self.from_replicas.pop(name, [None] * len(own)), strict=True)
        return [mine if mine is None or theirs is None else mine + theirs for mine, theirs in parts]

    def __call__(self) -> None:
        """Give the gradients to the parameters through autograd, which runs their hooks.

        That makes this stream wait for the parameters' own, and so for the all-to-all. All GEMMs are queued first.
        """
        pairs = chain(*[zip(to.parameters, self.compute(name), strict=True) for name, to in self.weights.items()])
        if wanted := [(parameter, part) for parameter, part in pairs if part is not None]:
            parameters, parts = zip(*wanted, strict=True)
            torch.autograd.backward(parameters, parts)


def defer(deferred: DeferredWgrad, chunks_key: object, weights: dict[str, Destination], later: dict) -> None:
    """File what a back end has left for `later`. Calls with one `chunks_key` share an entry in each backward pass."""
    key = chunks_key or object(), torch_internals.current_graph_task_id()
    if not deferred or deferred[-1].key != key:
        deferred.append(Unfinished(key, weights))
    for name, part in later.items():
        deferred[-1].later[name].append(part)


class SharedWgrad:
    """What the calls of the op on one set of matrices share, within `in_order`."""

    def __init__(self, matrices: list[Tensor], order: int) -> None:
        self.matrices = matrices
        self.order = order
        self.key = object()  # for `defer`. The graph keeps only this, and so none of the tensors here
        self.autocast_copies: tuple[Tensor, Tensor] | None = None

    @cached_property
    def link(self) -> Tensor:
        """The op's input in place of the matrices. Its node finishes their gradients."""
        link = _LateGradients.apply(*self.matrices)
        torch_internals.set_sequence_nr(link.grad_fn, self.order)
        return link


class _LateGradients(torch.autograd.Function):
    """Stands between the matrices and the op, and finishes what the op's backward has left in `ctx.deferred`."""

    @staticmethod
    def forward(ctx: Any, *matrices: Tensor) -> Tensor:
        ctx.deferred = DeferredWgrad()
        ctx.set_materialize_grads(False)
        return matrices[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        unfinished = ctx.deferred.pop()
        return tuple(chain(*map(unfinished.compute, unfinished.weights)))


def reserve_order() -> int:
    """Autograd runs its nodes in the reverse of the order in which they were made. This is a place in that order."""
    node: Any = torch.empty(0, device="cpu", requires_grad=True).clone().grad_fn
    return 0 if node is None else torch_internals.sequence_nr(node)  # None with gradients off


# Not an argument of the experts, since a wrapper of their `forward` need not pass unknown ones on.
sharing: ContextVar[Callable[[list[Tensor]], SharedWgrad] | None] = ContextVar("sharing", default=None)


@contextmanager
def in_order(order: int | None) -> Iterator[None]:
    """The experts' calls in this block compute their weight gradients together, at a place from `reserve_order`."""
    found: dict[tuple[int, ...], SharedWgrad] = {}

    def share(matrices: list[Tensor]) -> SharedWgrad:
        key = tuple(map(id, map(getattr, matrices, repeat(_OWNER), matrices)))
        return found.setdefault(key, SharedWgrad(matrices, order or 0))

    token = sharing.set(None if order is None else share)
    try:
        yield
    finally:
        sharing.reset(token)
