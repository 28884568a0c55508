"""Showing selective activation checkpointing only those of the layer's ops that it can safely save.

It knows an op by how many like it came before, and refuses a saved result that has since been written to. But a
recompute skips the layer's counting, and routing and collectives work in place. Those ops are cheap, and always rerun.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

_WORTH_SAVING = {"aten::mm", "aten::addmm", "aten::bmm", "aten::linear", "moekit::route", "moekit::expert_mlp"}


def only_products_saved() -> AbstractContextManager:
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    is_selective = type(_python_dispatch._get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    return _filtered() if is_selective else nullcontext()


@contextmanager
def _filtered() -> Iterator[None]:
    with _python_dispatch._pop_mode_temporarily() as selective, _Filter(selective):
        yield


class _Filter(TorchDispatchMode):
    def __init__(self, selective: TorchDispatchMode) -> None:
        super().__init__()
        self.selective = selective

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        # A policy that saves the draws before the layer's must save those too, or they would come out differently.
        if func._schema.name in _WORTH_SAVING or torch.Tag.nondeterministic_seeded in func.tags:
            return self.selective.__torch_dispatch__(func, types, args, kwargs or {})
        return func(*args, **kwargs or {})
