"""Work that may fail on some ranks. Then all raise, so that none waits, or goes on in the belief that it is done."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup


def on_device(device: torch.device) -> AbstractContextManager:
    """For collectives of objects. NCCL sends those from the current GPU, and `.to(device)` does not change that one.

    For tensors that are on no GPU yet, it takes the `device_id` of `init_process_group`.
    """
    gpu = device if device.type == "cuda" else getattr(dist.group.WORLD, "bound_device_id", None)
    return torch.cuda.device(gpu) if gpu is not None and gpu.type == "cuda" else nullcontext()


def from_group(value: object, group: ProcessGroup | None = None) -> list[Any]:
    values = [value] * dist.get_world_size(group)
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


@contextmanager
def failing_together(group: ProcessGroup | None = None) -> Iterator[None]:
    """The body may run no collective."""
    try:
        yield
    except Exception as error:
        from_group(f"Rank {dist.get_rank()} failed with {type(error).__name__}: {error}", group)
        raise
    if problem := next(filter(None, from_group(None, group)), None):
        raise ValueError(problem)


def on_first_rank(work: Callable[[], object]) -> None:
    """Rank 0 works, and the others wait."""
    with failing_together():
        if dist.get_rank() == 0:
            work()
