"""Stages hold different layers and read different files, so one may meet a fault that the others do not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch.distributed import ProcessGroup


def from_group(value: object, group: ProcessGroup) -> list[Any]:
    values = [value] * group.size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


def from_all_ranks(value: object, groups: ProcessGroupCollection) -> list[Any]:
    """The values of all ranks that hold a part of the model, in one order."""
    return [each for stage in from_group(from_group(value, groups.tp_dp_cp), groups.pp) for each in stage]


@contextmanager
def failing_together(groups: ProcessGroupCollection) -> Iterator[None]:
    """An error on one rank is raised on all, where they would have waited for it. The body may run no collective."""
    try:
        yield
    except Exception as error:
        from_all_ranks(f"Rank {dist.get_rank()} failed with {type(error).__name__}: {error}", groups)
        raise
    if problem := next(filter(None, from_all_ranks(None, groups)), None):
        raise ValueError(problem)
