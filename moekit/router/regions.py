"""Which checkpointed regions are running, so that a recompute can be matched with its own forward pass.

A region is known by the object that its checkpoint keeps for backward, which lives just as long as the graph:
torch's frame for a non-reentrant checkpoint, and the autograd function's `ctx` for a reentrant one, whoever wrote it.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, Function
from torch.utils.checkpoint import _CheckpointFrame

Region = Any


def open_regions() -> list[Region]:
    """Those whose first pass is running."""
    frames = [each for hook in _pack_hooks() for each in _captured(hook) if isinstance(each, _CheckpointFrame)]
    return [*frames, *_running_functions("forward")]


def recomputed_region() -> Region | None:
    """The one whose recompute is running. None if that is some other kind of checkpoint's."""
    for hook in _pack_hooks():
        for each in _captured(hook):
            if isinstance(each, weakref.ref) and isinstance(frame := each(), _CheckpointFrame):
                return frame
    node = torch._C._current_autograd_node()
    is_in_its_backward = next(_running_functions("backward"), None) is node  # and not in a hook before it
    return node if node is not None and is_in_its_backward and _forward_has_ctx(node) else None


def is_reentrant(region: Region) -> bool:
    return not isinstance(region, _CheckpointFrame)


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
    autograd: Any = torch._C._autograd
    pairs = []
    while (pair := autograd._top_saved_tensors_default_hooks(True)) is not None:
        pairs.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(pairs):
        autograd._push_saved_tensors_default_hooks(*pair)
    return [pack for pack, _ in pairs]


def _captured(hook: Callable) -> list[object]:
    """What one of torch's own checkpoint hooks refers to. A recompute's refers to its frame weakly."""
    if getattr(hook, "__module__", None) != _CheckpointFrame.__module__:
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
    return node._forward_cls.setup_context is Function.setup_context
