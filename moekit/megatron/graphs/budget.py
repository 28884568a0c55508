"""`moe_expert_rank_capacity_factor`: a bound on the routes that a rank computes, and so on its experts' buffers.

Routes past the bound are left out, and raise a flag on the device. After each step Megatron's `PagedStashRunner` reads
the flags. If one is up, it lifts the bound and runs the step again, so that no step that counts has dropped anything.
Outside that runner the routes are lost, so they count as dropped, and the layer's next call fails.
"""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from moekit.distributed.placement import ExpertPlacement
from moekit.kernels import eager
from moekit.kernels.permute.permutation import count_slots
from moekit.megatron.compat import COMM_MANAGER, MAX_TOKENS_PER_RANK
from moekit.megatron.dispatcher import DispatcherView
from moekit.megatron.graphs.protocol import captures_whole_layer
from moekit.megatron.patching import wrap_permanently
from moekit.megatron.router import Router
from moekit.router.recompute import is_recompute
from moekit.router.router import Routing
from moekit.token_dispatcher.base import Dispatcher, Received
from moekit.torch_internals import assert_async

_UNHANDLED = (
    "In this layer's last call a rank got more routes than moe_expert_rank_capacity_factor allows, and the rest were "
    "dropped. Raise the factor, unset it, or wrap the schedule in Megatron's PagedStashRunner to run the step again."
)


class _Budget:
    """Layers with the same factor share one, since the loop misses some: those in a hybrid model's MTP stack."""

    def __init__(self, factor: float, top_k: int, device: int) -> None:
        # The loop sets the factor here, and works out from the next two which factor would have been enough.
        self.moe_expert_rank_capacity_factor: float | None = factor
        self.router_topk = top_k
        self._max_tokens_per_rank = 0
        self.is_exceeded = torch.zeros(1, dtype=torch.bool, device=device)
        self.most_routes = torch.zeros(1, dtype=torch.int64, device=device)
        self.is_in_runner = False


_budgets: WeakValueDictionary[tuple, _Budget] = WeakValueDictionary()


def _in_runner(run: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    dispatchers = (layer.token_dispatcher for layer in runner.moe_layers)
    budgets = {getattr(each, COMM_MANAGER) for each in dispatchers if isinstance(each, RankCapacity)}
    for budget in budgets:
        budget.is_in_runner = True
    try:
        return run(runner, *args, **kwargs)
    finally:
        for budget in budgets:
            budget.is_in_runner = False


class RankCapacity(DispatcherView):
    """The `token_dispatcher` of a layer with the bound. Megatron's loop looks for the flags there."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        config: TransformerConfig,
        groups: ProcessGroupCollection,
        placement: ExpertPlacement,
        router: nn.Module,
    ) -> None:
        from megatron.core.transformer.moe.paged_stash import PagedStashRunner  # new in 0.18, as the factor is

        super().__init__(dispatcher, config, groups, placement.local_experts)
        if not 0 < config.moe_expert_rank_capacity_factor < math.inf:
            raise ValueError(
                f"moe_expert_rank_capacity_factor={config.moe_expert_rank_capacity_factor} must be above 0."
            )
        if captures_whole_layer(config) and config.cuda_graph_impl != "full_iteration":
            raise ValueError(
                "moe_expert_rank_capacity_factor does not work in a CUDA graph of the whole layer, which would replay "
                "the bound in a step that runs again. Unset it, or use cuda_graph_impl='full_iteration'."
            )
        self.placement = placement
        self._statistics: Any = router.router_parts.statistics if isinstance(router, Router) else None
        terms = config.moe_expert_rank_capacity_factor, config.moe_router_topk, torch.cuda.current_device()
        self._comm_manager = _budgets.setdefault(terms, _Budget(*terms))
        self._has_dropped = torch.zeros_like(self._comm_manager.is_exceeded)
        self._has_run_outside_runner = False
        wrap_permanently(PagedStashRunner, "__call__", _in_runner)

    def before_dispatch(self, routing: Routing, training: bool) -> tuple[Routing, int | None]:
        """The routing to dispatch, and the budget for `after_dispatch`. That is None while the loop has lifted it."""
        factor = self._comm_manager.moe_expert_rank_capacity_factor
        if factor is None:
            return routing, None
        slices = self.placement.tp_size  # each route is computed on that many ranks
        setattr(self._comm_manager, MAX_TOKENS_PER_RANK, len(routing.expert_ids) * slices)
        budget = int(routing.expert_ids.numel() * slices * factor)
        if not self._comm_manager.is_in_runner:
            routing = self._drop_and_count(budget, routing, training)
        elif self._has_run_outside_runner:
            assert_async(~self._has_dropped, _UNHANDLED)
        return routing, budget

    def after_dispatch(self, received: Received, budget: int) -> Received:
        ids = received.expert_ids
        if budget >= ids.numel():
            return received
        routes_so_far = (ids >= 0).flatten().cumsum(0)
        if not self._is_warming_up():
            self._note_load(routes_so_far[-1:], budget)
        ids = ids.masked_fill(routes_so_far.view_as(ids) > budget, -1)
        return eager.replaced(received, expert_ids=ids, num_routes=budget)

    @torch.compiler.disable
    def _drop_and_count(self, budget: int, routing: Routing, training: bool) -> Routing:
        """The senders leave out what does not fit, so each knows its own loss and all ranks fail together."""
        ids = routing.expert_ids
        owners = torch.arange(self.placement.ep_size, device=ids.device)
        goes_to = (self.placement.expert_to_owner(ids.flatten()) == owners[:, None]) & (ids.flatten() >= 0)  # [EP, T·k]
        loads = self._from_all_ranks(goes_to.sum(1), training)  # [senders, EP]
        places = loads[: self.placement.rank].sum(0)[:, None] + goes_to.cumsum(1)
        is_dropped = (goes_to & (places > budget)).any(0).view_as(ids)
        if not (is_recompute() or self._is_warming_up()):
            assert_async(~self._has_dropped, _UNHANDLED)
            self._has_run_outside_runner = True
            most = loads.sum(0).amax(0, keepdim=True)
            self._has_dropped |= most > budget
            self._note_load(most, budget)
            if self._statistics is not None:
                dropped = count_slots(ids.masked_fill(~is_dropped, -1), self.placement.num_experts)
                self._statistics.drop(dropped, training)
        return Routing(ids.masked_fill(is_dropped, -1), routing.weights.masked_fill(is_dropped, 0))

    def _from_all_ranks(self, row: Tensor, training: bool) -> Tensor:
        if self.placement.num_ranks == 1:
            return row[None]
        table = row.new_empty(self.placement.num_ranks, len(row))
        dist.all_gather_into_tensor(table, row[None], self.group)
        self.traffic.counter(training).add_rows(len(table) - 1, table)
        return table

    def _note_load(self, routes: Tensor, budget: int) -> None:
        self._comm_manager.is_exceeded |= routes > budget
        torch.maximum(self._comm_manager.most_routes, routes, out=self._comm_manager.most_routes)

    def _is_warming_up(self) -> bool:
        return bool(self.traffic.is_warming_up and self.traffic.is_warming_up())

    # What Megatron's `PagedStashRunner` calls.

    def check_over_budget(self) -> Tensor:
        return self._comm_manager.is_exceeded

    def check_required_capacity(self) -> Tensor:
        return self._comm_manager.most_routes

    def reset_over_budget(self) -> None:
        self._comm_manager.is_exceeded.zero_()
        self._comm_manager.most_routes.zero_()
        self._has_dropped.zero_()

    def invalidate_ep_bootstrap(self) -> None:
        """NCCL EP sets its buffers up again. There are none here."""

    def grow_ep_recv_capacity(self, capacity: int) -> None:
        """NCCL EP enlarges its buffers. Here the rows that arrive always have room."""
