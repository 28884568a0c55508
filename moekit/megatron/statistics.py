"""The loads of a router that is not moekit's, for `collect_stats`. Tools such as ms-swift bring their own."""

from typing import Any

import torch
from torch import Tensor, nn

from moekit.kernels.route.routing import add_to_totals
from moekit.router.recompute import is_recompute
from moekit.router.statistics import KEPT_ROUTER_TOTALS, RunningStats, routes_in_maps


def count_calls(router: nn.Module, num_experts: int) -> nn.Module:
    """In a hook, which sees the calls of Megatron's stages as it does those of moekit's."""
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
