"""The two ways in which Triton's kernels stand in for themselves. A process can take only one.

The layer needs right ids and counts from them. So a first process interprets them, counts, and records their results.
A second one goes through Triton's real launch code to a driver that copies those results in.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import triton
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

from benchmarks.host_work.stand_in import GEMMS, clock, events, tensors_in
from moekit import torch_internals

Recording = dict[str, list[list[Tensor]]]  # by kernel: for each launch, its tensors afterwards

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_FREE = (*_ALLOCATIONS, "_unsafe_view", "lift_fresh", "scalar_tensor", "_local_scalar_dense", "promote_types")


class _CountingOps(TorchDispatchMode):
    """Counts each op that writes at least one element as one launch. A few, such as a sort, are several."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "moekit":
            with self:
                return OPDEFS[op.name()]._init_fn(*args, **kwargs)
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        is_idle = isinstance(result, Tensor) and not result.numel()
        copies_itself = name == "copy_" and args[0].is_set_to(args[1])
        if not (op.is_view or name in _FREE or is_idle or copies_itself):
            events.append(f"torch {name}")
        return result


def interpret(recording: Recording) -> None:
    """The GEMMs are left out. They are slow to interpret, and nothing on the host depends on their values."""
    run = InterpretedFunction.run

    def recorded(kernel, *arguments, **options) -> None:
        name = kernel.fn.__name__
        events.append(f"triton {name}")
        if name not in GEMMS:
            with torch._C._DisableTorchDispatch():
                before = len(events)
                run(kernel, *arguments, **options)
                del events[before:]  # the interpreter's own reads
                recording.setdefault(name, []).append([each.detach().clone() for each in tensors_in(arguments)])

    InterpretedFunction.run = recorded


@contextmanager
def counting_ops() -> Iterator[None]:
    """The layer is not told of the mode, or it would take the path that it has for tracers."""
    depth = torch_internals.count_dispatch_modes
    torch_internals.count_dispatch_modes = lambda: 0
    try:
        with _CountingOps():
            yield
    finally:
        torch_internals.count_dispatch_modes = depth


class IdleDriver:
    """Triton compiles for an H100 and binds its arguments as ever. Only the last step, in C, is missing."""

    def __init__(self) -> None:
        self.results: dict[str, deque[list[Tensor]]] = defaultdict(deque)
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda *_: None,
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
        )
        triton.runtime.driver.set_active(self)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)

    def play(self, recording: Recording) -> None:
        self.results = {name: deque(launches) for name, launches in recording.items()}

    def launcher_cls(self, source, metadata):
        def launch(*arguments) -> None:
            if metadata.name in GEMMS:
                clock.mark("gemm")
                return
            with clock.stopped():
                for tensor, result in zip(tensors_in(arguments), self.results[metadata.name].popleft(), strict=False):
                    tensor.data.copy_(result)

        return launch
