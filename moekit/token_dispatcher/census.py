"""The forward pass's one exchange of counts and one host sync, after which every rank knows what all will send."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


class Census(NamedTuple):
    rows: np.ndarray  # [source, destination]
    routes: np.ndarray  # [source, destination]: the (token, expert) pairs that those rows stand for
    rows_on_device: Tensor
    # Whether any rank needs these gradients.
    tokens_need_grad: bool
    weights_need_grad: bool
    experts_need_grad: bool


def take_census(
    group: dist.ProcessGroup | None, rows: Tensor, routes: Tensor, needs_grad: tuple[bool, ...], terms: dict[str, Any]
) -> Census:
    """`rows` and `routes` are this rank's, by destination. All ranks must have the same `terms`, or all raise."""
    size, terms = len(rows), terms | {"torch.is_grad_enabled()": torch.is_grad_enabled()}
    flags = sum((need and torch.is_grad_enabled()) << bit for bit, need in enumerate(needs_grad))
    header = zlib.crc32(repr(terms).encode()) << 8 | flags  # one number, which reaches the device without a copy
    table = told = torch.cat([rows.long(), routes, routes.new_full((1,), header)])
    if group is not None:
        table = told.new_empty(size * len(told))
        dist.all_gather_into_tensor(table, told, group=group)
    table = table.view(size, -1)
    counts = table.numpy(force=True)
    if (counts[:, -1] >> 8 != header >> 8).any():
        raise ValueError(_disagreement(group, terms))
    anyone = int(np.bitwise_or.reduce(counts[:, -1]))
    return Census(counts[:, :size], counts[:, size:-1], table[:, :size], *(bool(anyone >> bit & 1) for bit in range(3)))


def _disagreement(group: dist.ProcessGroup | None, terms: dict[str, Any]) -> str:
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, {name: repr(value) for name, value in terms.items()}, group=group)
    first, (rank, other) = everyone[0], next(pair for pair in enumerate(everyone) if pair[1] != everyone[0])
    names = [name for name in first if first[name] != other.get(name, first[name])]
    found = "; ".join(f"{name} is {first[name]} on rank 0 and {other[name]} on rank {rank}" for name in names)
    return f"The ranks of an expert-parallel group disagree: {found}."
