"""The all-to-all dispatcher behind transformers' interface for expert parallelism."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import EPImplementation

from moekit.config import DispatchOptions
from moekit.distributed.placement import ExpertPlacement
from moekit.hf.experts import NAME, as_routing, local_experts, route_by_route
from moekit.hf.routers import counter_of
from moekit.kernels.permute.permutation import check_ids
from moekit.moe.routed import LocalExperts
from moekit.moe.shares import RoutedInShares
from moekit.transformers_internals import EXPERTS_IMPLEMENTATION


class ExpertParallel(EPImplementation):
    """Sends a token once to each rank that holds any of its experts, where transformers' own sends it k times."""

    options = DispatchOptions()  # `register` sets them

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self.options = self.options  # those of the time when the model is built
        group = ep_mesh.get_group()
        self.experts = experts
        self.placement = ExpertPlacement.over(self.num_local_experts * group.size(), group)
        self.routed = RoutedInShares(tp_mesh, self.placement, group, self.options)
        counter_of(experts).dispatcher = self.routed.dispatcher

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H], [T, k] and [T, k] -> [T, H]."""
        check_ids(top_k_index, self.placement.num_experts)
        routing = as_routing(top_k_index, top_k_weights)
        if getattr(self.experts.config, EXPERTS_IMPLEMENTATION) == NAME:
            experts = local_experts(self.experts, self.experts_forward, self.routed.takes_unrounded)
            y = self.routed(hidden_states, routing, experts)
            return y.to(hidden_states.dtype)  # under autocast too, as on one rank
        for name in ("max_rank_load", "moe_ep_invariant_combine", "batch_invariant_mode"):
            if getattr(self.options, name):
                raise ValueError(f'{name} needs moekit\'s experts. Pass experts_implementation="{NAME}".')
        return self.routed(hidden_states, routing, LocalExperts(self.experts, self._compute_by_route))

    def _compute_by_route(self, rows: Tensor, ids: Tensor, weights: Tensor, num_routes: int | None) -> Tensor:
        outputs = route_by_route(self._run_other_experts, rows, ids, weights, self.num_local_experts, num_routes)
        return outputs.to(rows.dtype)

    def _run_other_experts(self, rows: Tensor, ids: Tensor) -> Tensor:
        """They get a spare row, since with none they leave the graph, and other ranks would wait in backward."""
        rows = F.pad(rows, (0, 0, 0, 1))
        ids = F.pad(ids.clamp(min=0), (0, 0, 0, 1))  # they know no -1, and such a row's result is not used
        return self.experts_forward(rows, ids, rows.new_ones(ids.shape))[:-1]
