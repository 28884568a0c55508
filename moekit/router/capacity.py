"""Dropping the routes that an expert has no room for. Room is counted among one rank's tokens."""

import torch
from torch import Tensor


def capacity_of(num_tokens: Tensor, k: int, num_experts: int, factor: float) -> Tensor:
    return ((num_tokens * k).double() / num_experts * factor).ceil().long()


def over_capacity(ids: Tensor, weights: Tensor, capacity: Tensor, policy: str) -> Tensor:
    """[T, k]: the slots to drop. An expert keeps its heaviest routes ("probs") or its earliest, as it does in a tie."""
    flat = ids.flatten()
    places = torch.arange(len(flat), device=ids.device)
    # A NaN would sort first, and take a place from a token that can use it.
    order = (
        weights.detach().flatten().nan_to_num(-1).argsort(descending=True, stable=True) if policy == "probs" else places
    )
    experts, regrouping = flat[order].sort(stable=True)
    too_late = places - torch.searchsorted(experts, experts) >= capacity
    return torch.empty_like(too_late).scatter_(0, order[regrouping], too_late).view(ids.shape)


def fill_to_capacity(routing_map: Tensor, capacity: Tensor) -> Tensor:
    """Megatron's padded map [T, E]: each expert also gets the earliest other tokens, until it is full."""
    return routing_map | ((~routing_map).cumsum(0) <= capacity - routing_map.sum(0))
