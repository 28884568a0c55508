"""The router's parts that follow Megatron's own random streams, replay switch and recompute."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from moekit.megatron.compat import HAS_TENSOR_METRICS
from moekit.router import gating, selector, statistics
from moekit.router.batch import Batch, Routing
from moekit.router.options import RouterOptions
from moekit.router.recompute import backward_may_follow

if HAS_TENSOR_METRICS:
    from moekit.megatron.observer import Observer
else:
    from moekit.router.observer import Observer  # type: ignore[assignment]

__all__ = ["Gate", "Observer", "RunningStats", "Selector"]


class Gate(gating.Gate):
    def is_forced(self, router: Any, options: RouterOptions) -> bool:
        return options.forces_balance or getattr(router.config, "moe_router_force_biased", None) is not None

    def override_logits(self, router: Any, logits: Tensor, options: RouterOptions) -> Tensor:
        if options.forces_balance:
            logits = moe_utils.apply_random_logits(logits)
        if (spread := getattr(router.config, "moe_router_force_biased", None)) is not None:
            logits = moe_utils.apply_biased_logits(logits, spread, router.layer_number)
        return logits


class Selector(selector.Selector):
    """Obeys Megatron's `RouterReplay`, unless moekit's own replay is on."""

    def replay(self, router: Any, batch: Batch, ids: Tensor) -> Tensor | None:
        taped = super().replay(router, batch, ids)
        if taped is not None or router.router_replay is None:
            return taped
        k = batch.rule.k
        own = torch.where(ids < 0, torch.arange(k, device=ids.device), ids)  # stock cannot replay a -1
        logits = batch.logits.detach()
        _, chosen = router.router_replay.get_replay_topk(logits, k, None, None, lambda *_, **__: (None, own))
        return None if chosen is own else chosen


class RunningStats(statistics.RunningStats):
    """With full recompute, the overlap schedule repeats a pass outside backward. Only the repeat has a graph."""

    def __init__(self, config: TransformerConfig, gate_loss_names: tuple[str, ...]) -> None:
        super().__init__(config.num_moe_experts, gate_loss_names)
        self.config = config

    def add(self, routing: Routing, batch: Batch, losses: list[Tensor], load: Tensor | None) -> None:
        if self._counts_this_pass(batch.training):
            super().add(routing, batch, losses, load)

    def drop(self, counts: Tensor, training: bool) -> None:
        if self._counts_this_pass(training):
            super().drop(counts, training)

    def _counts_this_pass(self, training: bool) -> bool:
        repeats = self.config.overlap_moe_expert_parallel_comm and self.config.recompute_granularity == "full"
        return not (repeats and training) or backward_may_follow()
