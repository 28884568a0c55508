"""When stock's own methods have to route, and the way from their `[T, E]` maps back to moekit's `[T, k]`."""

from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe import router as stock
from torch import Tensor, nn

from moekit.kernels.route.routing import add_to_totals
from moekit.megatron.hook_detection import (
    cached_check,
    defines,
    depends_on,
    hidden_method,
    is_original_package,
    patch_on,
    takes_part_in_a_call,
)
from moekit.router import router as core
from moekit.router.recompute import is_recompute
from moekit.router.router import Routing, at_least_fp32
from moekit.router.statistics import KEPT_ROUTER_TOTALS, RunningStats, routes_in_maps

_STOCK_CLASSES = (stock.TopKRouter, stock.Router)
# Left out: `forward`, which `call_router` treats as a hook, and a method that runs only between steps.
_METHODS = tuple(
    name
    for owner in _STOCK_CLASSES
    for name, value in vars(owner).items()
    if callable(value) and takes_part_in_a_call(name) and name not in ("forward", "reset_global_aux_loss_tracker")
)
# Of `moe_utils`, and called from there. The functions that the router's module imports are watched in that module.
_HELPERS = ("group_limited_topk", "get_capacity", "compute_normalized_router_scores", "RouterGatingLinearFunction")
_SETTINGS = ("topk", "score_function", "routing_type", "enable_expert_bias", "calculate_per_token_loss")


def settings_of(router: Any) -> list:
    """What stock's constructor copies from the config, and outside code may set afterwards."""
    return [getattr(router, name) for name in _SETTINGS]


@cached_check
def find_patch(router: Any) -> str | None:
    """The name of something in stock's routing that outside code has changed, and that moekit's routing would skip."""
    depends_on(router, "router_replay", "built_settings", *_SETTINGS)
    replay = router.router_replay
    if replay is not None:
        depends_on(replay)
        if not is_original_package(type(replay).__module__):
            return "router.router_replay"
        if patch := patch_on(type(replay)):
            return patch
    if own_gate(type(router)):  # its author may have used stock's names for other things, and that is no patch
        return patch_on(stock.TopKRouter) or patch_on(stock.Router) or patch_on(stock) or patch_on(moe_utils, _HELPERS)
    if method := hidden_method(router, _METHODS):
        return f"router.{method}"
    if (settings := settings_of(router)) != router.built_settings:
        changed = zip(_SETTINGS, settings, router.built_settings, strict=True)
        return next(f"router.{name}" for name, now, before in changed if now != before)
    return _patch_on_classes(type(router))


@torch.compiler.assume_constant_result
def _patch_on_classes(kind: type) -> str | None:
    for owner in kind.__mro__:
        if patch := patch_on(owner, None if owner in _STOCK_CLASSES else _METHODS):
            return patch
        if owner is stock.Router:
            break
    return patch_on(stock) or patch_on(moe_utils, _HELPERS)


@torch.compiler.assume_constant_result
def own_gate(kind: type) -> str | None:
    """The name of a user's subclass that overrides `logits` or `route`."""
    for owner in kind.__mro__:
        if owner is core.Router:
            break
        if defines(owner, ("logits", "route")) and not is_original_package(owner.__module__):
            return owner.__name__
    return None


def lost_on_stock(router: Any) -> str | None:
    """What this router does that stock's methods would not."""
    tape = router.router_parts.tape
    if tape.recording is not None or tape.playing is not None:
        return "record_routing and replay_routing"
    for owner in type(router).__mro__:
        if core.Router in owner.__bases__ and stock.TopKRouter not in owner.__mro__:
            return f"the gate {owner.__name__}"
    if gate := own_gate(type(router)):
        return f"the gate {gate}"
    rule = router.read_options().eval_rule
    group_size = len(router.weight) // rule.num_groups
    if rule.limits_groups and rule.experts_per_group_score != min(max(rule.k // rule.kept_groups, 1), group_size):
        return "a group_score other than 'topk_sum'"
    return None


def as_routing(probs: Tensor, routing_map: Tensor, padding: Tensor | None, k: int) -> Routing:
    """Maps [T, E] -> [T, k]. A token may have fewer than k experts, and more if the others' weights are zero."""
    if probs.ndim != 2 or routing_map.shape != probs.shape:
        raise ValueError(
            "A router must return probs and routing_map, both [tokens, experts], "
            f"but they are {list(probs.shape)} and {list(routing_map.shape)}."
        )
    chosen = routing_map.bool() if padding is None else routing_map.bool() & ~padding.reshape(-1, 1)
    priority = chosen.int() + (chosen & (probs != 0))
    priority, ids = priority.sort(dim=1, descending=True, stable=True)
    if (priority[:, k : k + 1] == 2).any():
        raise ValueError(
            f"The router gave a token more than moe_router_topk={k} experts, and moekit's dispatcher has room for "
            "no more. Raise moe_router_topk, or pass dispatcher='stock'."
        )
    unused = priority[:, :k] == 0
    return at_least_fp32(
        Routing(ids[:, :k].masked_fill(unused, -1), probs.gather(1, ids[:, :k]).masked_fill(unused, 0))
    )


def count_routes(router: Any, probs: Tensor, routing_map: Tensor, padding: Tensor | None) -> None:
    """Add to `collect_stats` what stock's methods have routed. They count for the expert bias themselves."""
    if not is_recompute():
        router.follow_weight()
        _add_maps(router.router_parts.statistics, router, router.topk, probs, routing_map, padding)


def count_calls(router: nn.Module, num_experts: int) -> None:
    """The same for a router that a tool such as ms-swift has brought. A hook sees Megatron's stages call it too."""
    setattr(router, KEPT_ROUTER_TOTALS, RunningStats(num_experts))
    router.register_forward_hook(_count, with_kwargs=True)


@torch.compiler.disable  # or a compiled recompute could not be told from its forward pass
def _count(router: Any, args: tuple, kwargs: dict[str, Any], output: tuple[Tensor, Tensor]) -> None:
    probs, routing_map = output
    totals: RunningStats = getattr(router, KEPT_ROUTER_TOTALS)
    if is_recompute() or probs.shape[1:] != (totals.num_experts,):
        return
    if totals.counts.device != probs.device:
        with torch.inference_mode(False):
            totals.move_to(probs.device)
    padding = args[1] if len(args) > 1 else kwargs.get("padding_mask")
    _add_maps(totals, router, router.config.moe_router_topk, probs, routing_map, padding)


@torch.no_grad()
def _add_maps(totals: RunningStats, router: Any, k: int, probs: Tensor, chosen: Tensor, padding: Tensor | None) -> None:
    counts, num_tokens = routes_in_maps(probs, chosen, padding, router.config.moe_pad_expert_input_to_capacity)
    count_totals = totals.counts if router.training else totals.eval_counts
    add_to_totals(count_totals, totals.losses, None, counts, num_tokens, k, [])
