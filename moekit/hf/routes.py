"""transformers' routes in moekit's form, and a row for each route where experts cannot weigh and sum their own."""

from collections.abc import Callable

import torch
from torch import Tensor

from moekit.kernels.activations import working_dtype
from moekit.kernels.permutation import check_ids
from moekit.kernels.permutation_ops import permute, sort_slots, unpermute
from moekit.router.router import Routing, widened


def as_routing(top_k_index: Tensor, top_k_weights: Tensor) -> Routing:
    """A transformers router's choice [T, k]."""
    return widened(Routing(top_k_index.long(), top_k_weights))


def route_by_route(
    compute: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    num_experts: int,
    num_routes: int | None,
) -> Tensor:
    """The weighted sum [T, H] of what `compute` makes of rows [R, H] and their ids [R, 1], in at least fp32.

    R is `num_routes`, or else T·k. Rows beyond the routes in use have the id -1, and must come out finite.
    """
    if not torch.compiler.is_compiling():  # the sort trusts them
        check_ids(ids, num_experts)
    row_to_slot, slot_to_row, _ = sort_slots(ids, num_experts, "auto")
    slots = row_to_slot[:num_routes]
    maps = slots // ids.shape[1], slot_to_row, "auto"
    row_ids, scale = (each.reshape(-1, 1)[slots] for each in (ids, weights.masked_fill(ids < 0, 0)))
    rows = compute(permute(x, *maps), row_ids)
    return unpermute(rows * scale.to(working_dtype(rows.dtype)), *maps)
