"""transformers' balance loss, which pools the routing of all layers, when those lie on several stages and ranks.

Sums [2, E] of each expert's probabilities and counts go down the pipeline beside the hidden states, and
its gradient comes back the same way.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moekit.distributed.collectives import summed
from moekit.router.recompute import is_recompute
from moekit.sharding.layout import Layout
from moekit.sharding.plan import Plan


class PooledBalance:
    def __init__(self, model: Any, plan: Plan, layout: Layout) -> None:
        self.model = model
        self.layout = layout
        self.gates = [each.gate for each in plan.sparse if each.gate is not None]
        self.routed: list[tuple[Tensor, Tensor]] | None = None  # logits and ids, while a micro-batch is counted
        for gate in self.gates:
            gate.register_forward_hook(self._note)

    def applies(self, batch: Mapping[str, Any]) -> bool:
        """As in transformers: to the models that have a coefficient, and only with `output_router_logits`."""
        if not (self.gates and hasattr(self.model, "router_aux_loss_coef")):
            return False
        asked = batch.get("output_router_logits")
        return bool(self.model.config.output_router_logits if asked is None else asked)

    def no_sums(self) -> Tensor:
        return torch.zeros(2, self.model.num_experts, dtype=torch.float64, device=self.layout.device)

    def added_to(self, sums: Tensor, counted: Tensor) -> Tensor:
        """With this stage's routing of the tokens that `counted` [T] marks."""
        routed = self.routed or []
        self.routed = None
        for logits, ids in routed:
            probabilities = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
            counts = torch.zeros_like(probabilities).scatter_(1, ids, 1)
            sums = sums + torch.stack([probabilities, counts]).where(counted[:, None], 0).sum(1)
        return sums

    def loss(self, sums: Tensor) -> Tensor:
        """This rank's part, with no coefficient."""
        counts = summed(sums[1].detach(), self.layout.data.get_group())
        rows = (counts.sum() / self.model.num_experts_per_tok).clamp(min=1)
        return len(counts) * (counts * sums[0]).sum() / rows.square()

    def _note(self, gate: nn.Module, args: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
        if self.routed is None or is_recompute():
            return
        if gate.training and not torch.is_grad_enabled():
            raise RuntimeError("Reentrant checkpointing gives the balance loss no gradient. Use use_reentrant=False.")
        self.routed.append((output[0], output[2]))
