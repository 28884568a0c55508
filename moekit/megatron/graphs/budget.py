"""`moe_expert_rank_capacity_factor`: a bound on the routes that a rank computes, and so on its experts' buffers.

Routes past the bound are left out, and raise a flag on the device. After each step Megatron's training loop reads the
flags. If one is up, it lifts the bound and runs the step again, so that no step that counts has dropped anything.
"""

import math
from typing import Any
from weakref import WeakValueDictionary

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from moekit.megatron.graphs.protocol import captures_whole_layer
from moekit.router.batch import Routing
from moekit.token_dispatcher.base import Arrival, Dispatcher, LocalExperts, Received, Wrapper
from moekit.token_dispatcher.counts import Counts


class _Budget:
    """Layers with the same factor share one, since the loop misses some: those in a hybrid model's MTP stack."""

    def __init__(self, factor: float, top_k: int, device: int) -> None:
        # The loop sets the factor here, and works out from the next two which factor would have been enough.
        self.moe_expert_rank_capacity_factor: float | None = factor
        self.router_topk = top_k
        self._max_tokens_per_rank = 0
        self.is_exceeded = torch.zeros(1, dtype=torch.bool, device=device)
        self.most_routes = torch.zeros(1, dtype=torch.int64, device=device)


_budgets: WeakValueDictionary[tuple, _Budget] = WeakValueDictionary()


class BudgetedDispatcher(Wrapper[Any]):
    """`slices` is the size of expert tensor parallelism, under which each route is computed on that many ranks."""

    def __init__(self, inner: Dispatcher, config: TransformerConfig, slices: int) -> None:
        super().__init__(inner)
        if not 0 < config.moe_expert_rank_capacity_factor < math.inf:
            raise ValueError(
                f"moe_expert_rank_capacity_factor={config.moe_expert_rank_capacity_factor} must be above 0."
            )
        if captures_whole_layer(config) and config.cuda_graph_impl != "full_iteration":
            raise ValueError(
                "moe_expert_rank_capacity_factor does not work in a CUDA graph of the whole layer, which would replay "
                "the bound in a step that runs again. Unset it, or use cuda_graph_impl='full_iteration'."
            )
        self.slices = slices
        terms = config.moe_expert_rank_capacity_factor, config.moe_router_topk, torch.cuda.current_device()
        self._comm_manager = _budgets.setdefault(terms, _Budget(*terms))

    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Counts | None = None
    ) -> tuple[Arrival, Any]:
        arrival, handle = self.inner.dispatch(tokens, routing, experts, counts)
        factor = self._comm_manager.moe_expert_rank_capacity_factor
        if factor is None:
            return arrival, handle
        self._comm_manager._max_tokens_per_rank = len(tokens) * self.slices
        budget = int(routing.expert_ids.numel() * self.slices * factor)
        return lambda: self._within(budget, arrival()), handle

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        return self.inner.combine(rows, handle)

    def _within(self, budget: int, received: Received) -> Received:
        ids = received.expert_ids
        if budget >= ids.numel():
            return received
        routes_so_far = (ids >= 0).flatten().cumsum(0)
        if not (self.traffic.is_warming_up and self.traffic.is_warming_up()):
            self._comm_manager.is_exceeded |= routes_so_far[-1:] > budget
            torch.maximum(self._comm_manager.most_routes, routes_so_far[-1:], out=self._comm_manager.most_routes)
        return received._replace(expert_ids=ids.masked_fill(routes_so_far.view_as(ids) > budget, -1), num_routes=budget)

    # What Megatron's `PagedStashRunner` calls.

    def check_over_budget(self) -> Tensor:
        return self._comm_manager.is_exceeded

    def check_required_capacity(self) -> Tensor:
        return self._comm_manager.most_routes

    def reset_over_budget(self) -> None:
        self._comm_manager.is_exceeded.zero_()
        self._comm_manager.most_routes.zero_()

    def invalidate_ep_bootstrap(self) -> None:
        """NCCL EP sets its buffers up again. There are none here."""

    def grow_ep_recv_capacity(self, capacity: int) -> None:
        """NCCL EP enlarges its buffers. Here the rows that arrive always have room."""
