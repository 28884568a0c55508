"""Checks on every save and load in a process that has one of moekit's layers, in any training loop.

They refuse three things that Megatron would do silently: dropping LoRA adapters, mixing a CPU rehearsal's checkpoints
with a GPU job's, and opening a checkpoint as another model because a spec function's defaults have changed.
A layer cannot see these for itself, since `dist_checkpointing.load` reads only the keys that the model asks for.
"""

import json
import re
import sys
import uuid
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.dist_checkpointing.validation import parse_strict_flag
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moekit.io.messages import as_value_error
from moekit.io.text_files import read_json_object
from moekit.megatron.compat import LOAD_BASE_CHECKPOINT, repair_reading_of_shapes, start_save_helper
from moekit.megatron.patching import arguments_of, wrap_permanently
from moekit.torch_internals import STATE_DICT_VERSION

ADAPTERS = "experts.lora."
CHECKPOINT_NAME = re.compile(r"iter_\d+|release")
_ASKS_FOR_A_PART = ("log_all", "return_all", "ignore_all")
_MARK_VERSION = 1


def guard_checkpoints() -> None:
    repair_reading_of_shapes()
    wrap_permanently(serialization, "load", _load)
    wrap_permanently(serialization, "save", _save)
    if loop := sys.modules.get("megatron.training.checkpointing"):  # which reads the other formats
        wrap_permanently(loop, LOAD_BASE_CHECKPOINT, _read_in_loop)


def _save(save: Callable[..., Any], sharded_state_dict: Any, checkpoint_dir: str, *args: Any, **kwargs: Any) -> Any:
    refuse_on_gpu(checkpoint_dir)
    start_save_helper()
    entries = sharded_tensors(sharded_state_dict)
    scores_as_stock = _score_is_defaulted(entries)  # first, since saving replaces their tensors
    result = save(sharded_state_dict, checkpoint_dir, *args, **kwargs)
    if not is_in_object_store(checkpoint_dir):
        if scores_as_stock:
            STOCK_SCORE.put_on(Path(checkpoint_dir))
        elif any(entry.key.endswith("router.weight") for entry in entries):  # an earlier save may have left the mark
            STOCK_SCORE.path(Path(checkpoint_dir)).unlink(missing_ok=True)
    return result


def _load(load: Callable[..., Any], sharded_state_dict: Any, checkpoint_dir: str, *args: Any, **kwargs: Any) -> Any:
    refuse_on_gpu(checkpoint_dir)
    entries = sharded_tensors(sharded_state_dict)
    if any("experts." in entry.key for entry in entries):
        given = arguments_of(load, sharded_state_dict, checkpoint_dir, *args, **kwargs)
        stored = serialization.load_tensors_metadata(str(checkpoint_dir), given.get("sharded_strategy")).keys()
        _check_stored(entries, stored, checkpoint_dir)
        if "strict" not in given or parse_strict_flag(given["strict"]).value not in _ASKS_FOR_A_PART:
            _check_adapters([entry.key for entry in entries], stored)
        # A checkpoint's adapters may have no alpha. The model then keeps its own.
        if absent := {id(each) for each in entries if each.key.endswith(f"{ADAPTERS}alpha") and each.key not in stored}:
            _, sharded_state_dict = extract_matching_values(sharded_state_dict, lambda each: id(each) in absent)
    is_checked = _score_is_defaulted(entries)  # first, since loading replaces their tensors
    loaded = load(sharded_state_dict, checkpoint_dir, *args, **kwargs)
    if is_checked:  # the result is a plain dictionary, which has no version for `load_state_dict` to see
        state = loaded[0] if isinstance(loaded, tuple) else loaded  # with the mismatched keys
        for each in nested_values(state):
            if isinstance(each, Tensor):
                _checked[each] = True
    return loaded


def _read_in_loop(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = read(*args, **kwargs)
    state, name, *_ = result
    if state is not None and isinstance(name, str) and (checkpoint := checkpoint_around(name)):
        refuse_on_gpu(checkpoint)
    return result


def sharded_tensors(state: Any) -> list[Any]:
    return [each for each in nested_values(state) if isinstance(each, ShardedTensor | ShardedTensorFactory)]


def _check_adapters(wanted: Collection[str], stored: Collection[str]) -> None:
    def layers(keys: Collection[str], part: str) -> set[str]:
        return {key.partition(part)[0] for key in keys if part in key}

    if bare := layers(stored, ADAPTERS) & (layers(wanted, "experts.") - layers(wanted, ADAPTERS)):
        raise unexpected_adapters(min(bare))


def unexpected_adapters(layer: str) -> ValueError:
    return ValueError(
        f"The checkpoint has LoRA adapters in {layer}experts, and the model has none, so they would be lost. "
        "Call add_lora before loading it."
    )


class Mark(NamedTuple):
    """A file in a checkpoint's folder, which records what Megatron's own files do not."""

    format: str

    def path(self, folder: Path) -> Path:
        return folder / f"{self.format}.json"

    @as_value_error()
    def is_on(self, folder: Path) -> bool:
        path = self.path(folder)
        if not path.exists():
            return False
        if (version := read_json_object(path).get("format_version")) != _MARK_VERSION:
            raise ValueError(f"{path} has format version {version}, and this moekit reads {_MARK_VERSION}.")
        return True

    def put_on(self, folder: Path) -> None:
        """Several ranks may do so at once."""
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{self.format}.{uuid.uuid4().hex}"
        draft.write_text(json.dumps({"format": self.format, "format_version": _MARK_VERSION}) + "\n")
        draft.replace(self.path(folder))


REHEARSAL = Mark("moekit-rehearsal")  # on what a run on the CPU has saved
STOCK_SCORE = Mark("moekit-stock-group-score")


def is_in_object_store(path: object) -> bool:
    return "://" in str(path)


def checkpoint_around(path: str | Path) -> Path | None:
    """The iteration's folder, from the name of that folder or of a rank's file in it."""
    nearest = [Path(path), *Path(path).parents][:3]
    return next((each for each in nearest if CHECKPOINT_NAME.fullmatch(each.name)), None)


def refuse_on_gpu(checkpoint: str | Path) -> None:
    path = Path(checkpoint)
    if torch.cuda.device_count() and REHEARSAL.is_on(path):
        raise ValueError(
            f"A rehearsal on the CPU saved {path}, and a GPU job neither loads that nor saves beside it. "
            f"Use another folder, or delete what the rehearsal saved. If you do want it, delete {REHEARSAL.path(path)}."
        )


# The spec functions' earlier defaults. Under those a router had no bias, which a checkpoint shows. With a device limit
# it scored a rank by its best expert, which a checkpoint does not show. So a model that follows stock's rule says so
# when it is saved: a state dict by its router's version, and a distributed checkpoint by `STOCK_SCORE`. Anything else
# needs `group_score` to be passed.

_STOCK_SCORE_VERSION = 2
DEFAULTED = "moekit_defaulted"  # on a router's weight: the keywords that were left to a default which has changed
_checked = WeakIdKeyDictionary()  # the tensors of distributed checkpoints that have passed `_check_stored`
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
        _check_defaults(router.defaulted_keywords, has_bias=f"{prefix}bias" in state, scores_as_stock=is_stocks)


def _check_stored(entries: list[Any], stored: Collection[str], folder: str) -> None:
    """`entries` are the sharded tensors that a model asks for, and `stored` the checkpoint's keys."""
    for entry in entries:
        if (defaulted := getattr(entry.data, DEFAULTED, None)) and entry.key in stored:
            has_bias = f"{entry.key.removesuffix('weight')}bias" in stored
            _check_defaults(defaulted, has_bias=has_bias, scores_as_stock=STOCK_SCORE.is_on(Path(folder)))


def _score_is_defaulted(entries: list[Any]) -> bool:
    return any("group_score" in getattr(entry.data, DEFAULTED, ()) for entry in entries)


def _check_defaults(defaulted: Collection[str], has_bias: bool, scores_as_stock: bool) -> None:
    fits = {"router_bias": has_bias, "group_score": scores_as_stock}
    if refusals := [_REFUSALS[keyword] for keyword in fits if keyword in defaulted and not fits[keyword]]:
        raise ValueError(" ".join(refusals))
