"""Going round torch's registry of ops when nothing traces the call.

A registered op is what a compiler needs to see. In eager mode it costs more host time than a small layer's work.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is real, and no kind of tracing has to see what is done with it."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_plain_inference(tensor: Tensor) -> bool:
    """Whether autograd need not see it either."""
    return not torch.is_grad_enabled() and is_plain(tensor)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work. Both need plain autograd, or Functions written for them."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


@contextmanager
def outside_transforms(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """For counting and planning. It gives the tensors' plain values, with no gradient."""
    values = [torch.func.debug_unwrap(each.detach()) for each in tensors]
    with torch._C._DisableFuncTorch():
        yield [each.detach() for each in values]


def refuse_export(what: str) -> None:
    # torch 2.11's compiler answers True to the call, export or not. The flag behind it is right.
    if torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True):
        raise NotImplementedError(f"torch.export cannot capture {what}. torch.compile can, with graph breaks.")


_in_traced_graph = ContextVar("in_traced_graph", default=False)


@contextmanager
def in_traced_graph() -> Iterator[None]:
    """For the body of a registered op."""
    token = _in_traced_graph.set(True)
    try:
        yield
    finally:
        _in_traced_graph.reset(token)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def may_be_captured(device: torch.device) -> bool:
    """Whether new tensors may be in a CUDA graph's memory. Those of a compiled graph are, even as it warms up."""
    return _in_traced_graph.get() or is_capturing(device)


class DifferentiableOp:
    """A function that is registered as the op `name`, and that plain calls reach without the registry.

    `save(ctx, inputs, output)` and `backward(ctx, *grads)` serve both ways, so both keep the same tensors.
    """

    def __init__(
        self, name: str, forward: Callable, *, fake: Callable, save: Callable, backward: Callable, schema: str
    ) -> None:
        self._forward = forward
        self._registered = torch.library.custom_op(name, forward, mutates_args=(), schema=schema)
        self._registered.register_fake(fake)
        self._registered.register_autograd(backward, setup_context=save)

        def forward_and_save(ctx: Any, *inputs: Any) -> Any:
            output = forward(*inputs)
            save(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward_and_save), "backward": staticmethod(backward)}
        self._function: Any = type(name.replace("::", "_"), (torch.autograd.Function,), methods)

    def __call__(self, first: Tensor, *rest: Any) -> Any:
        """Only `first` can have a gradient."""
        if not is_plain(first):
            return self._registered(first, *rest)
        if first.requires_grad and torch.is_grad_enabled():
            return self._function.apply(first, *rest)
        return self._forward(first, *rest)


def autocast_is_on(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled("cpu" if tensor.is_cpu else tensor.device.type)


def without_autocast(tensor: Tensor) -> AbstractContextManager:
    return torch.autocast(tensor.device.type, enabled=False) if autocast_is_on(tensor) else nullcontext()
