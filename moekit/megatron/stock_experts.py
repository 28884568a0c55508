"""Megatron's own experts behind moekit's dispatcher. They want a row per route, sorted by expert."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor, nn

from moekit.config import ROUTER_DTYPES
from moekit.distributed import seeds
from moekit.kernels import eager
from moekit.kernels.permutation_ops import permute, sort_slots, unpermute


def run_stock_experts(
    experts: nn.Module, count: int, backend: str, x: Tensor, ids: Tensor, weights: Tensor, num_routes: int | None = None
) -> Tensor:
    """As `GroupedMLP.forward`, for a module of `count` experts. It needs their loads on the host, which is a sync."""
    if eager.is_capturing(x.device):
        raise RuntimeError(
            "A CUDA graph cannot capture experts that are Megatron's own, or that have a hook, a patch or a wrapper, "
            "behind moekit's dispatcher. Capture only moe_router and moe_preprocess."
        )
    permutation = sort_slots(ids, count, backend)
    loads = permutation.group_sizes().long().cpu()
    permutation = permutation._replace(row_to_slot=permutation.row_to_slot[: int(loads.sum())])
    maps = permutation.row_to_token(), permutation.slot_to_row
    probs = permute(weights.reshape(-1, 1), permutation.row_to_slot, permutation.slot_to_row.view(-1, 1), backend)
    dtype = ROUTER_DTYPES[experts.config.moe_router_dtype] or x.dtype  # type: ignore[index, union-attr]
    rows, _ = experts(permute(x, *maps, backend), loads, probs.flatten().to(dtype))
    return unpermute(rows.to(x.dtype), *maps, backend)


def draws_as_now(device: torch.device) -> Callable[[], AbstractContextManager]:
    """As `seeds.draws_as_now`, with the streams that Megatron's linears fork."""
    plain = seeds.draws_as_now(device)
    tracker = get_cuda_rng_tracker()
    states = tracker.get_states()

    @contextmanager
    def replaying() -> Iterator[None]:
        later = tracker.get_states()
        tracker.set_states(dict(states))
        try:
            with plain():
                yield
        finally:
            tracker.set_states(later)

    return replaying
