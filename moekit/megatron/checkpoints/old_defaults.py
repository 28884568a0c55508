"""Refusing a checkpoint that a spec function built with other defaults, since it would open as another model.

Under those defaults a router had no bias, which a checkpoint shows. With a device limit it scored a rank by its best
expert, which a checkpoint does not show. So a model that follows stock's rule says so when it is saved: a state dict
by its router's version, and a distributed checkpoint by a mark. Anything else needs `group_score` to be passed.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moekit.megatron.checkpoints.marks import Mark, is_in_object_store
from moekit.torch_internals import STATE_DICT_VERSION

STOCK_SCORE = Mark("moekit-stock-group-score")
_STOCK_SCORE_VERSION = 2
DEFAULTED = "moekit_defaulted"  # on a router's weight: the keywords that were left to a default which has changed
_checked = WeakIdKeyDictionary()  # the tensors of distributed checkpoints that have passed `check_stored`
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
    defaulted = set()
    if router_bias is None and config.add_bias_linear:
        defaulted.add("router_bias")
    if group_score is None and rules_differ:
        defaulted.add("group_score")
        # Stock's state dicts in this process then carry the same version, and can be loaded.
        setattr(TopKRouter, STATE_DICT_VERSION, _STOCK_SCORE_VERSION)
    if defaulted:
        router.defaulted_keywords = frozenset(defaulted)
        router.mark_parameters()
        router.register_load_state_dict_pre_hook(_check_state_dict)
    if group_score not in (None, "topk_sum"):
        setattr(router, STATE_DICT_VERSION, 1)


def _check_state_dict(router: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    if f"{prefix}weight" in state:
        is_stocks = metadata.get("version", 0) >= _STOCK_SCORE_VERSION or state[f"{prefix}weight"] in _checked
        _check(router.defaulted_keywords, has_bias=f"{prefix}bias" in state, scores_as_stock=is_stocks)


def check_stored(entries: list[Any], stored: Collection[str], folder: str) -> None:
    """`entries` are the sharded tensors that a model asks for, and `stored` the checkpoint's keys."""
    for entry in entries:
        if (defaulted := getattr(entry.data, DEFAULTED, None)) and entry.key in stored:
            has_bias = f"{entry.key.removesuffix('weight')}bias" in stored
            _check(defaulted, has_bias=has_bias, scores_as_stock=STOCK_SCORE.is_on(Path(folder)))


def remember_checked(loaded: Any) -> None:
    """A distributed checkpoint is loaded as a plain dictionary, which has no version for `load_state_dict` to see."""
    for each in nested_values(loaded[0] if isinstance(loaded, tuple) else loaded):  # with the mismatched keys
        if isinstance(each, Tensor):
            _checked[each] = True


@contextmanager
def marking(entries: list[Any], folder: str) -> Iterator[None]:
    """Around a save, which replaces the entries' tensors. It also removes the mark of an earlier save there."""
    is_stocks = score_is_defaulted(entries)
    yield
    if is_in_object_store(folder):
        return
    if is_stocks:
        STOCK_SCORE.put_on(Path(folder))
    elif any(entry.key.endswith("router.weight") for entry in entries):
        STOCK_SCORE.path(Path(folder)).unlink(missing_ok=True)


def score_is_defaulted(entries: list[Any]) -> bool:
    return any("group_score" in getattr(entry.data, DEFAULTED, ()) for entry in entries)


def _check(defaulted: Collection[str], has_bias: bool, scores_as_stock: bool) -> None:
    fits = {"router_bias": has_bias, "group_score": scores_as_stock}
    if refusals := [_REFUSALS[keyword] for keyword in fits if keyword in defaulted and not fits[keyword]]:
        raise ValueError(" ".join(refusals))
