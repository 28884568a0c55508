"""What may overrule the top-k: ids from the caller, Sinkhorn, or a replay.

The weights still come from this call's logits, so the router learns.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.kernels.activations import working_dtype
from moekit.kernels.ids import as_routes
from moekit.kernels.permutation import check_ids
from moekit.kernels.routing import fill_padding, weights_of
from moekit.router.batch import Batch, Routing
from moekit.router.replay import Tape
from moekit.router.sinkhorn import sinkhorn_ids


class Selector:
    def __init__(self) -> None:
        self.tape = Tape()

    def __call__(self, router: nn.Module, batch: Batch, expert_ids: Tensor | None) -> Routing:
        """`expert_ids` [..., k] are the caller's."""
        if expert_ids is None and batch.training and batch.options.uses_sinkhorn:
            expert_ids = sinkhorn_ids(batch.logits, batch.padding, batch.rule.k)
        replayed = self.replay(router, batch, batch.top_k.ids if expert_ids is None else expert_ids)
        if replayed is not None:
            return _routing_to(replayed, batch)
        if expert_ids is not None:
            return _routing_to(expert_ids, batch)
        return Routing(batch.top_k.ids, batch.top_k.weights)

    def replay(self, router: nn.Module, batch: Batch, ids: Tensor) -> Tensor | None:
        """Given the choice so far, returns the ids to use instead."""
        return self.tape.note(ids)


def _routing_to(ids: Tensor, batch: Batch) -> Routing:
    """`ids` [..., k], in which -1 is no expert."""
    rule = batch.rule
    count, num_experts = batch.logits.shape
    ids = fill_padding(as_routes(ids, count, rule.k, batch.logits.device), batch.padding, -1)
    if not torch.compiler.is_compiling():
        check_ids(ids, num_experts)
    logits = batch.logits.to(working_dtype(batch.logits.dtype))
    weights = weights_of(F.pad(logits, (1, 0), value=-torch.inf), ids + 1, rule)
    return Routing(ids, weights.masked_fill(ids < 0, 0))
