"""What torch is doing around a call: tracing, transforms, autocast, graph capture or selective checkpointing.

A compiler needs to see a registered op. In eager mode that costs more host time than a small layer's work, so a
plain call goes round the registry.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from moekit import torch_internals

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Record = TypeVar("Record", bound=NamedTuple)

_WORTH_SAVING = {"aten::mm", "aten::addmm", "aten::bmm", "aten::linear", "moekit::route", "moekit::expert_mlp"}


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is real, and no kind of tracing has to see what is done with it."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or torch_internals.count_dispatch_modes()
        or torch_internals.are_func_transforms_active()
        or torch_internals.is_jit_tracing()
    )


def is_plain_inference(tensor: Tensor) -> bool:
    """Whether autograd need not see it either."""
    return not torch.is_grad_enabled() and is_plain(tensor)


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, except that an eager call does not import the compiler.

    The few functions that every pass of a layer enters spell this out instead, which saves a Python call.
    """

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **kwargs)

    return wrapping(function, call)


def wrapping(function: Callable[Arguments, Result], wrapper: Callable[..., Result]) -> Callable[Arguments, Result]:
    """`functools.wraps`. The compiler keeps its graphs by code object, so each wrapper also gets one of its own."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__qualname__)
    return wraps(function)(wrapper)


def replaced(record: Record, **changes: Any) -> Record:
    """`_replace` for code that may be compiled. In torch 2.11, its result leaves a graph as an empty tuple."""
    return type(record)(**{**record._asdict(), **changes})  # type: ignore[call-overload]


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work. Both need plain autograd, or Functions written for them."""
    if torch.compiler.is_compiling():
        return False
    return torch_internals.are_func_transforms_active() or torch_internals.forward_ad_level() >= 0


@contextmanager
def outside_transforms(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """For counting and planning. It gives the tensors' plain values, with no gradient."""
    values = [torch.func.debug_unwrap(each.detach()) for each in tensors]
    with torch_internals.without_func_transforms():
        yield [each.detach() for each in values]


def refuse_export(what: str) -> None:
    if torch.compiler.is_compiling() and torch_internals.is_exporting():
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


def autocast_input(x: Tensor) -> tuple[Tensor, bool]:
    """`x` in the dtype in which a GEMM would take it, and whether autocast chose that dtype."""
    kind = "cpu" if x.is_cpu else x.device.type
    if x.is_meta or not torch.is_autocast_enabled(kind) or x.dtype == torch.float64:
        return x, False
    return x.to(torch.get_autocast_dtype(kind)), True


def without_autocast(tensor: Tensor) -> AbstractContextManager:
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    if tensor.is_meta or not torch.is_autocast_enabled(kind):
        return nullcontext()
    return torch.autocast(kind, enabled=False)


def safe_for_selective_checkpointing() -> AbstractContextManager:
    """Show selective activation checkpointing only those of the layer's ops that it can safely save.

    It knows an op by how many like it came before, and refuses a saved result that has since been written to. But a
    recompute skips the layer's counting, and routing and collectives work in place. Those ops are cheap, and rerun.
    """
    if torch.compiler.is_compiling() or not torch_internals.count_dispatch_modes():
        return nullcontext()
    is_selective = type(torch_internals.current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    return _filtered() if is_selective else nullcontext()


@contextmanager
def _filtered() -> Iterator[None]:
    with torch_internals.without_top_dispatch_mode() as selective, _Filter(selective):
        yield


class _Filter(torch_internals.TorchDispatchMode):
    def __init__(self, selective: torch_internals.TorchDispatchMode) -> None:
        super().__init__()
        self.selective = selective

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = func.name().partition(".")[0]  # without the overload
        # A policy that saves the draws before the layer's must save those too, or they would come out differently.
        if name in _WORTH_SAVING or torch.Tag.nondeterministic_seeded in func.tags:
            return self.selective.__torch_dispatch__(func, types, args, kwargs or {})
        return func(*args, **kwargs or {})
