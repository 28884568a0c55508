"""Checkpoints from before the spec functions took stock's defaults, which must not open as another model.

Their routers had no bias, which a checkpoint shows. With a device limit they scored a rank by its best expert, which
it does not show. So what is saved now says that it follows stock's rule: a state dict by its router's version, and a
distributed checkpoint by a mark.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from megatron.core.transformer.moe.router import TopKRouter

from moekit.megatron.checkpoints.marks import Mark, is_in_object_store
from moekit.torch_internals import STATE_DICT_VERSION

STOCK_SCORE = Mark("moekit-stock-group-score")
_STOCK_SCORE_VERSION = 2
UNSAID = "moekit_unsaid"  # on a router's weight: the keywords that were left to a default which has changed
_REFUSALS = {
    "router_bias": (
        "The checkpoint has no router bias, and with add_bias_linear this layer has one, as stock's does. "
        "Pass router_bias=False to the spec function, which is what earlier versions of moekit built."
    ),
    "group_score": (
        "The checkpoint does not say how moe_router_topk_limited_devices scores a rank. Pass group_score to the spec "
        'function: "max" if an earlier version of moekit\'s spec functions built the model, and "topk_sum" if stock '
        "Megatron or swap_moe did."
    ),
}


def note_changed_defaults(router: Any, router_bias: bool | None, group_score: str | None) -> None:
    """For a router from a spec function, with the keywords as they were passed."""
    config = router.config
    limit = getattr(config, "moe_router_topk_limited_devices", None) or 0
    rules_differ = 0 < limit < config.expert_model_parallel_size and config.moe_router_topk >= 2 * limit
    unsaid = set()
    if router_bias is None and config.add_bias_linear:
        unsaid.add("router_bias")
    if group_score is None and rules_differ:
        unsaid.add("group_score")
        # So that stock's state dicts in this process say so too.
        setattr(TopKRouter, STATE_DICT_VERSION, _STOCK_SCORE_VERSION)
    if unsaid:
        router.unsaid_keywords = frozenset(unsaid)
        router.mark_parameters()
        router.register_load_state_dict_pre_hook(_check_state_dict)
    if group_score not in (None, "topk_sum"):
        setattr(router, STATE_DICT_VERSION, 1)


def _check_state_dict(router: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    if f"{prefix}weight" in state:
        is_stocks = metadata.get("version", _STOCK_SCORE_VERSION) >= _STOCK_SCORE_VERSION
        _check(router.unsaid_keywords, has_bias=f"{prefix}bias" in state, scores_as_stock=is_stocks)


def check_stored(entries: list[Any], stored: Collection[str], folder: str) -> None:
    """`entries` are the sharded tensors that a model asks for, and `stored` the checkpoint's keys."""
    for entry in entries:
        if (unsaid := getattr(entry.data, UNSAID, None)) and entry.key in stored:
            has_bias = f"{entry.key.removesuffix('weight')}bias" in stored
            _check(unsaid, has_bias=has_bias, scores_as_stock=STOCK_SCORE.is_on(Path(folder)))


def mark_saved(entries: list[Any], folder: str) -> None:
    if any("group_score" in getattr(entry.data, UNSAID, ()) for entry in entries) and not is_in_object_store(folder):
        STOCK_SCORE.put_on(Path(folder))


def _check(unsaid: Collection[str], has_bias: bool, scores_as_stock: bool) -> None:
    fits = {"router_bias": has_bias, "group_score": scores_as_stock}
    if refusals := [_REFUSALS[keyword] for keyword in fits if keyword in unsaid and not fits[keyword]]:
        raise ValueError(" ".join(refusals))
