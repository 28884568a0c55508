"""Dropping the routes that an expert has no room for. Room is counted among one rank's tokens."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moekit.router.batch import Batch, Count, Routing
from moekit.router.options import RouterOptions


@dataclass(frozen=True)
class Capacity:
    applies_in_eval: bool = True

    def __call__(self, routing: Routing, batch: Batch) -> Routing:
        if batch.options.capacity_factor is None or not (batch.training or self.applies_in_eval):
            return routing
        return drop(routing, over_capacity(*routing, batch))


def drop(routing: Routing, dropped: Tensor) -> Routing:
    return Routing(routing.expert_ids.masked_fill(dropped, -1), routing.weights.masked_fill(dropped, 0))


def over_capacity(ids: Tensor, weights: Tensor, batch: Batch) -> Tensor:
    """Which of the slots [T, k] to drop.

    An expert keeps its heaviest routes under the "probs" policy. Otherwise, and in a tie, it keeps its earliest.
    """
    capacity = _capacity(batch.num_tokens, batch.logits.shape[1], batch.options)
    flat = ids.flatten()
    order = places = torch.arange(flat.shape[0], device=ids.device)
    if batch.options.drop_policy == "probs":
        # A NaN would sort first, and take a place from a token that can use it.
        order = weights.detach().flatten().nan_to_num(-1).argsort(descending=True, stable=True)
    experts, regrouping = flat[order].sort(stable=True)
    too_late = places - torch.searchsorted(experts, experts) >= capacity
    return torch.empty_like(too_late).scatter_(0, order[regrouping], too_late).view(ids.shape)


def fill_to_capacity(routing_map: Tensor, options: RouterOptions) -> Tensor:
    """Megatron's padded map [T, E]: each expert also gets the earliest other tokens, until it is full."""
    num_tokens = routing_map.new_full((), len(routing_map), dtype=torch.int64)
    room = _capacity(num_tokens, routing_map.shape[1], options) - routing_map.sum(0)
    return routing_map | ((~routing_map).cumsum(0) <= room)


def _capacity(num_tokens: Count, num_experts: int, options: RouterOptions) -> Count:
    routes = num_tokens * options.training_rule.k
    factor = options.capacity_factor or 0
    if isinstance(routes, Tensor):
        return (routes.double() / num_experts * factor).ceil().long()
    return math.ceil(min(routes / num_experts * factor, routes))
