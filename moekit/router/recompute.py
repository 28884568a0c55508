"""Telling a forward pass from its recompute, which must have no side effects, and matching the two.

A checkpointed region is known by the object that its checkpoint keeps for backward, which lives as long as the graph.
For a non-reentrant checkpoint that is torch's frame. For a reentrant one, whoever wrote it, it is the `ctx`.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, Function

from moekit import torch_internals
from moekit.torch_internals import (
    CheckpointFrame,
    current_autograd_node,
    function_of,
    is_forward_ad_enabled,
    pop_saved_tensors_hooks,
    push_saved_tensors_hooks,
    top_saved_tensors_hooks,
)

Region = Any


def is_recompute() -> bool:
    """Whether this forward pass repeats an earlier one. Checkpointing, of any kind, does that in backward."""
    return torch_internals.current_graph_task_id() != -1


def backward_may_follow() -> bool:
    """False under a user's `no_grad`, but True in a reentrant checkpoint's first pass, which has no graph either."""
    if torch.compiler.is_compiling():  # where the two cannot be told apart
        return True
    inside_autograd_function = not is_forward_ad_enabled() and not torch.is_inference_mode_enabled()
    return torch.is_grad_enabled() or inside_autograd_function


def open_regions() -> list[Region]:
    """The regions whose first pass is running."""
    frames = [each for hook in _pack_hooks() for each in _captured(hook) if isinstance(each, CheckpointFrame)]
    return [*frames, *_running_functions("forward")]


def recomputed_region() -> Region | None:
    """The region whose recompute is running. None for a kind of checkpoint that is not known here."""
    for hook in _pack_hooks():
        for each in _captured(hook):
            if isinstance(each, weakref.ref) and isinstance(frame := each(), CheckpointFrame):
                return frame
    node = current_autograd_node()
    is_in_its_backward = next(_running_functions("backward"), None) is node  # and not in a hook before it
    return node if node is not None and is_in_its_backward and _forward_has_ctx(node) else None


def is_reentrant(region: Region) -> bool:
    return not isinstance(region, CheckpointFrame)


def may_be_unpacking() -> bool:
    """Whether another library's saved-tensor hooks are on. Its recompute would look like a reentrant one."""
    return any(not _captured(hook) for hook in _pack_hooks())


def around_recompute(region: Region, before: Callable[[], None], after: Callable[[], None]) -> None:
    if is_reentrant(region):
        region.register_prehook(lambda *_: before())
        region.register_hook(lambda *_: after())
        return
    recompute = region.recompute_fn

    def wrapped(*args: Any) -> Any:
        before()
        try:
            return recompute(*args)
        finally:
            after()

    region.recompute_fn = wrapped


def _pack_hooks() -> list[Callable]:
    """Innermost first. torch shows only the top of their stack, so this takes it apart and puts it back."""
    pairs = []
    while (pair := top_saved_tensors_hooks(True)) is not None:
        pairs.append(pair)
        pop_saved_tensors_hooks()
    for pair in reversed(pairs):
        push_saved_tensors_hooks(*pair)
    return [pack for pack, _ in pairs]


def _captured(hook: Callable) -> list[object]:
    """What one of torch's own checkpoint hooks refers to. A recompute's refers to its frame weakly."""
    if getattr(hook, "__module__", None) != CheckpointFrame.__module__:
        return []
    return [cell.cell_contents for cell in inspect.unwrap(hook).__closure__ or ()]


def _running_functions(method: str) -> Iterator[BackwardCFunction]:
    """The `ctx` of each autograd function that is inside this method, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        # Modules are passed over unread, since reading a frame's variables keeps them alive until it ends.
        may_have_ctx = code.co_name == method and code.co_argcount > 0 and code.co_varnames[0] != "self"
        if may_have_ctx and isinstance(ctx := frame.f_locals.get(code.co_varnames[0]), BackwardCFunction):
            yield ctx
        frame = frame.f_back


def _forward_has_ctx(node: Any) -> bool:
    return function_of(node).setup_context is Function.setup_context
