"""What may overrule the top-k: a hash table, Sinkhorn or given ids, and then each expert's capacity.

Whoever chooses the experts, their weights come from this call's logits, so the router still learns.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels import eager
from moekit.kernels.dtypes import as_int64, as_routes, is_integer, working_dtype
from moekit.kernels.permute.permutation import check_ids
from moekit.kernels.route.routing import fill_padding, top_k, weights_of
from moekit.router.options import Batch, Count, RouterOptions
from moekit.torch_internals import assert_async

# Sinkhorn's. The first two are Megatron's, since the choice depends on where the iteration stops.
_TOLERANCE = 1e-4
_EPSILON = 1e-8
_MOST_ROUNDS = 10_000


def weigh(ids: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The ids and weights [T, k] of the experts `ids` [..., k], in which -1 is no expert."""
    rule = batch.rule
    count, num_experts = batch.logits.shape
    ids = fill_padding(as_routes(ids, count, rule.k, batch.logits.device), batch.padding, -1)
    if not torch.compiler.is_compiling():
        check_ids(ids, num_experts)
    logits = batch.logits.to(working_dtype(batch.logits.dtype))
    weights = weights_of(F.pad(logits, (1, 0), value=-torch.inf), ids + 1, rule)
    return ids, weights.masked_fill(ids < 0, 0)


def placeholder_table(vocab_size: int, k: int, num_experts: int, device: torch.device) -> Tensor:
    """[vocab_size, k] int32. As in Megatron, token i gets the experts i, i + 1 and so on, until a table is loaded."""
    with torch.inference_mode(False):
        tokens = torch.arange(vocab_size, dtype=torch.int32, device=device)
        return (tokens[:, None] + torch.arange(k, dtype=torch.int32, device=device)) % num_experts


def hashed_ids(table: Tensor, input_ids: Tensor | None, batch: Batch) -> Tensor:
    """As in DeepSeek-V4: `table` gives the experts [T, k] of each token id. The ids of padding may be any number."""
    if input_ids is None:
        raise ValueError("This is one of the moe_num_hash_layers, which route by token id. Pass it input_ids.")
    if input_ids.shape != batch.shape or not is_integer(input_ids):
        raise ValueError(
            f"input_ids must be integers {list(batch.shape)}, one for each token, "
            f"but are {input_ids.dtype} {list(input_ids.shape)}."
        )
    if table.shape[1] != batch.rule.k:
        raise ValueError(f"moe_router_topk={batch.rule.k}, but tid2eid has {table.shape[1]} experts for each token.")
    ids = as_int64(input_ids).to(table.device).flatten()
    if batch.padding is not None:
        ids = ids.masked_fill(batch.padding, 0)
    known = ((ids >= 0) & (ids < table.shape[0])).all()
    if not ids.is_cpu or torch.compiler.is_compiling():
        assert_async(known, "input_ids must be from 0 to below hash_moe_vocab_size")
    elif not known:
        raise ValueError(
            f"input_ids must be from 0 to below hash_moe_vocab_size={len(table)}, "
            f"but are from {int(ids.min())} to {int(ids.max())}."
        )
    return table.index_select(0, ids)


@torch.no_grad()
def sinkhorn_ids(logits: Tensor, padding: Tensor | None, k: int) -> Tensor:
    """[T, E] -> ids [T, k], from scores that are rescaled until every expert has the same total.

    Padding and tokens that are not finite do not count. Each round waits for the device.
    """
    eager.refuse_export("Sinkhorn in training mode")
    cost = logits.float().exp()
    counted = cost.isfinite().all(1) if padding is None else cost.isfinite().all(1) & ~padding
    known = cost[counted]
    by_expert = cost.new_ones(cost.shape[1])
    for _ in range(_MOST_ROUNDS if len(known) else 0):
        by_token = 1 / len(known) / ((by_expert * known).sum(1) + _EPSILON)
        previous = by_expert
        by_expert = 1 / len(by_expert) / ((by_token[:, None] * known).sum(0) + _EPSILON)
        if not (previous - by_expert).abs().mean() > _TOLERANCE:
            break
    return top_k(by_expert * cost, k)


def over_capacity(ids: Tensor, weights: Tensor, batch: Batch) -> Tensor:
    """Which of the routes [T, k] their expert has no room for. Room is counted among this rank's tokens.

    An expert keeps its heaviest routes under the "probs" policy. Otherwise, and in a tie, it keeps its earliest.
    """
    capacity = _capacity(batch.num_tokens, batch.logits.shape[1], batch.options)
    flat = ids.flatten()
    places = torch.arange(flat.shape[0], device=ids.device)
    order = places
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
