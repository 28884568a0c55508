"""Megatron's own experts behind moekit's dispatcher. They want a row per route, sorted by expert."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor, nn

from moekit.config import ROUTER_DTYPES
from moekit.kernels import eager
from moekit.kernels.permute.permutation import permute, sort_slots, unpermute
from moekit.megatron.experts import MegatronExperts
from moekit.moe.chunks import Recompute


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
    permutation = eager.replaced(permutation, row_to_slot=permutation.row_to_slot[: int(loads.sum())])
    maps = permutation.row_to_token(), permutation.slot_to_row
    probs = permute(weights.reshape(-1, 1), permutation.row_to_slot, permutation.slot_to_row.view(-1, 1), backend)
    dtype = ROUTER_DTYPES[experts.config.moe_router_dtype] or x.dtype  # type: ignore[index, union-attr]
    rows, _ = experts(permute(x, *maps, backend), loads, probs.flatten().to(dtype))
    return unpermute(rows.to(x.dtype), *maps, backend)


class RecomputeWithTracker(Recompute):
    """A chunk's recompute must also repeat the draws from the random streams that Megatron's linears fork."""

    def same_random_state(self) -> AbstractContextManager:
        return _TrackerStates(get_cuda_rng_tracker().get_states())


class _TrackerStates(AbstractContextManager):
    """It can be entered more than once, as it is with `retain_graph`."""

    def __init__(self, states: dict[str, Any]) -> None:
        self.states = states
        self.later: dict[str, Any] = {}

    def __enter__(self) -> None:
        self.later = get_cuda_rng_tracker().get_states()
        get_cuda_rng_tracker().set_states(dict(self.states))

    def __exit__(self, *_: object) -> None:
        get_cuda_rng_tracker().set_states(self.later)


def deferring_wgrad(experts: object, defers: bool) -> AbstractContextManager:
    """Stock's own experts read the config for themselves."""
    return experts.deferring_wgrad() if defers and isinstance(experts, MegatronExperts) else nullcontext()
