"""The dispatcher's work on ids. With two experts a rank and three ranks, for a token's ids [[4, 0, 5]]:

count_by_owner    [[1, 0, 1], [1, 0, 2]]
distinct_owners   [[2, -1, 0]]

These are not registered as torch ops, so a tracer sees their torch code.
A plain eager call may get the kernels in owners_triton.py.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moekit.distributed.placement import ExpertPlacement
from moekit.kernels import backends, eager


class OwnersCase(NamedTuple):
    placement: ExpertPlacement
    k: int


_TRITON = backends.TritonChoice("permute.owners_triton", OwnersCase)


def count_by_owner(expert_ids: Tensor, placement: ExpertPlacement, backend: str = "cpu") -> Tensor:
    """[T, k] -> [2, ep_size] int64: the tokens that have an expert on each owner, and their routes there."""
    if eager.is_plain(expert_ids) and (kernels := _TRITON[backend, expert_ids.device, placement, expert_ids.shape[1]]):
        return kernels.count_by_owner(expert_ids, placement)
    columns = placement.expert_to_owner(expert_ids).long() + 1  # column 0 takes the ids that are -1
    routes = columns.new_zeros(expert_ids.shape[0], 1 + placement.ep_size)
    routes = routes.scatter_add_(1, columns, torch.ones_like(columns))[:, 1:]
    return torch.stack([routes.count_nonzero(0), routes.sum(0)])


def distinct_owners(expert_ids: Tensor, placement: ExpertPlacement, backend: str = "cpu") -> Tensor:
    """[T, k] -> [T, min(k, ep_size)]: each of a token's owners once, highest first. Any place may hold a -1."""
    if eager.is_plain(expert_ids) and (kernels := _TRITON[backend, expert_ids.device, placement, expert_ids.shape[1]]):
        return kernels.distinct_owners(expert_ids, placement)
    owners = placement.expert_to_owner(expert_ids).sort(dim=1, descending=True).values
    owners[:, 1:].masked_fill_(owners[:, 1:] == owners[:, :-1], -1)
    if owners.shape[1] > placement.ep_size:  # then some columns can go
        owners = owners.sort(dim=1, descending=True).values[:, : placement.ep_size]
    return owners


def join_routes(expert_ids: Tensor, weights: Tensor) -> Tensor:
    """[T, k] and [T, k] -> [T, 2k]: the weights and then the ids, so that both travel in one collective.

    The ids count from 1, so that a row of zeros names no expert. In fp32 they are exact up to 2²⁴.
    """
    return torch.cat([weights, (expert_ids + 1).to(weights.dtype)], dim=1)


def ids_in_routes(routes: Tensor, k: int) -> Tensor:
    """[R, 2k or more] -> the ids [R, k] that `join_routes` was given."""
    return routes.detach()[:, k : 2 * k].long() - 1


def split_routes(routes: Tensor, placement: ExpertPlacement, backend: str = "cpu") -> tuple[Tensor, Tensor]:
    """[R, 2k] -> the ids, numbered within this rank, and the weights."""
    k = routes.shape[1] // 2
    if eager.is_plain(routes) and (kernels := _TRITON[backend, routes.device, placement, k]):
        return kernels.split_routes(routes, placement)
    return placement.expert_to_local(routes.detach()[:, k:].long() - 1), routes[:, :k]
