"""Stages hold different layers and read different files, so one may meet a fault that the others do not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup


def from_group(value: object, group: ProcessGroup) -> list[Any]:
    values = [value] * group.size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


@contextmanager
def failing_together(group: ProcessGroup) -> Iterator[None]:
    """An error on one rank is raised on all, where they would have waited for it. The body may run no collective."""
    try:
        yield
    except Exception as error:
        from_group(f"Rank {dist.get_rank()} failed with {type(error).__name__}: {error}", group)
        raise
    if problem := next(filter(None, from_group(None, group)), None):
        raise ValueError(problem)
