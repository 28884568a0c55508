"""A GPU that does nothing, and ranks that all hold this rank's tokens. Importing this changes torch for good.

Tensors stay on the CPU but say that they are on a GPU, so the layer takes its CUDA path. They are tiny, so a torch op
costs about what its launch would.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor

GEMMS = ("_up", "_project", "_down_backward", "_weight_gradient", "_add_parts")


class Clock:
    """The host's time, less what the stand-ins take."""

    def __init__(self) -> None:
        self.excluded = 0.0
        self.marks: dict[str, float] = {}

    def now(self) -> float:
        return time.perf_counter() - self.excluded

    def mark(self, event: str) -> None:
        self.marks.setdefault(event, self.now())

    @contextmanager
    def stopped(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.excluded += time.perf_counter() - start


clock = Clock()
events: list[str] = []  # each launch, upload and sync, where they are being counted


def pretend_tensors_are_on_a_gpu() -> None:
    Tensor.is_cuda = True
    Tensor.is_cpu = False
    Tensor.record_stream = lambda tensor, stream: None
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    _watch_uploads()
    _watch_syncs()
    _add_mixed_gemm()


def _watch_uploads() -> None:
    """A tensor that is made from Python's numbers has to be uploaded."""
    make = torch.tensor

    def tensor(*arguments, pin_memory=False, **options) -> Tensor:
        events.append("upload")
        return make(*arguments, **options)

    torch.tensor = tensor


def _watch_syncs() -> None:
    def watched(name: str):
        read = getattr(Tensor, name)

        def method(tensor: Tensor, *arguments, **options):
            events.append("sync")
            clock.mark("sync")
            return read(tensor, *arguments, **options)

        return method

    for name in ("numpy", "tolist", "item", "__int__", "__float__", "__bool__"):
        setattr(Tensor, name, watched(name))


def _add_mixed_gemm() -> None:
    """torch has it only for GPUs."""
    multiply = torch.mm

    def mm(left: Tensor, right: Tensor, out_dtype: torch.dtype | None = None, **options) -> Tensor:
        if out_dtype is None:
            return multiply(left, right, **options)
        with clock.stopped(), torch._C._DisableTorchDispatch():
            left, right = left.to(out_dtype), right.to(out_dtype)
        return multiply(left, right)

    torch.mm = mm


def pretend_ranks_are_alike() -> None:
    """This is rank 0, so every peer sends it what it sends itself."""
    done = SimpleNamespace(wait=lambda: None)

    def repeat_into(output: Tensor, source: Tensor, *_, **__) -> SimpleNamespace:
        events.append("collective")
        with clock.stopped(), torch._C._DisableTorchDispatch():
            part = source.detach().flatten()[: output.numel() // dist.get_world_size()]
            output.zero_().view(-1)[: part.numel() * dist.get_world_size()] = part.repeat(dist.get_world_size())
        return done

    dist.all_to_all_single = dist.all_gather_into_tensor = repeat_into


def tensors_in(arguments: tuple) -> list[Tensor]:
    found = [tensors_in(each) if isinstance(each, tuple) else [each] for each in arguments]
    return [each for group in found for each in group if isinstance(each, Tensor)]
