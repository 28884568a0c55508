"""The all-to-all dispatcher behind transformers' interface for expert parallelism."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import EPImplementation

from moekit.hf.experts import NAME
from moekit.hf.routes import route_by_route
from moekit.kernels.activations import working_dtype
from moekit.kernels.op import check_ids
from moekit.moe.layer import as_tokens, is_training
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.base import Delivery
from moekit.token_dispatcher.shares import SharingDispatcher


class ExpertParallel(EPImplementation):
    """Sends a token once to each rank that holds any of its experts, where transformers' own sends it k times."""

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self.experts, self.num_experts = experts, self.num_local_experts * ep_mesh.size()
        self.dispatcher = SharingDispatcher(AllToAllDispatcher(self.num_experts, ep_mesh.get_group()), tp_mesh)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        check_ids(top_k_index, self.num_experts, top_k_index.numel())
        weights = top_k_weights.to(working_dtype(top_k_weights.dtype))  # the ids travel in this dtype too
        work = self.dispatcher.dispatch(
            as_tokens(hidden_states), Routing(top_k_index, weights), is_training(self.experts)
        )
        return self.dispatcher.combine(self._compute(work).to(work.rows.dtype), work.handle)

    def _compute(self, work: Delivery) -> Tensor:
        rows, ids, weights, num_routes, _ = work
        if self.experts.config._experts_implementation == NAME:
            return self.experts_forward(rows, ids, weights, num_routes=num_routes)
        return route_by_route(self._run_other_experts, rows, ids, weights, self.num_local_experts, num_routes)

    def _run_other_experts(self, rows: Tensor, ids: Tensor) -> Tensor:
        """They get a spare row, since with none they leave the graph, and other ranks would wait in backward."""
        rows, ids = F.pad(rows, (0, 0, 0, 1)), F.pad(ids, (0, 0, 0, 1))
        return self.experts_forward(rows, ids, rows.new_ones(ids.shape))[:-1]
