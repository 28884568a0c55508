"""Counting loads under Megatron: those of moekit's router, and of one that a tool such as ms-swift has brought."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from moekit.kernels.route.routing import add_to_totals
from moekit.router.options import Batch
from moekit.router.recompute import backward_may_follow, is_recompute
from moekit.router.statistics import KEPT_ROUTER_TOTALS, RunningStats, routes_in_maps


class StatsUnderSchedule(RunningStats):
    """With full recompute, the overlap schedule repeats a pass outside backward. Only the repeat has a graph."""

    def __init__(self, config: TransformerConfig, gate_loss_names: tuple[str, ...]) -> None:
        super().__init__(config.num_moe_experts, gate_loss_names)
        self.config = config

    def add(self, ids: Tensor, batch: Batch, losses: list[Tensor], load: Tensor | None) -> None:
        if self._counts_this_pass(batch.training):
            super().add(ids, batch, losses, load)

    def drop(self, counts: Tensor, training: bool) -> None:
        if self._counts_this_pass(training):
            super().drop(counts, training)

    def _counts_this_pass(self, training: bool) -> bool:
        repeats = self.config.overlap_moe_expert_parallel_comm and self.config.recompute_granularity == "full"
        return not (repeats and training) or backward_may_follow()


def count_calls(router: nn.Module, num_experts: int) -> nn.Module:
    """For another's router. In a hook, which sees the calls of Megatron's stages as it does those of moekit's."""
    setattr(router, KEPT_ROUTER_TOTALS, RunningStats(num_experts))
    router.register_forward_hook(_count, with_kwargs=True)
    return router


@torch.compiler.disable  # or a compiled recompute could not be told from its forward pass
@torch.no_grad()
def _count(router: Any, args: tuple, kwargs: dict[str, Any], output: tuple[Tensor, Tensor]) -> None:
    probs, routing_map = output
    totals: RunningStats = getattr(router, KEPT_ROUTER_TOTALS)
    if is_recompute() or probs.shape[1:] != (totals.num_experts,):
        return
    if totals.counts.device != probs.device:
        with torch.inference_mode(False):
            totals.move_to(probs.device)
    padding = args[1] if len(args) > 1 else kwargs.get("padding_mask")
    counts, num_tokens = routes_in_maps(probs, routing_map, padding, router.config.moe_pad_expert_input_to_capacity)
    count_totals = totals.counts if router.training else totals.eval_counts
    add_to_totals(count_totals, totals.losses, None, counts, num_tokens, router.config.moe_router_topk, [])
