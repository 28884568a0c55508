"""Checks on every save and load in a process that has one of moekit's layers, in any training loop.

`dist_checkpointing.load` reads only the keys that a model asks for, so a layer cannot see what else is there.
"""

import sys
from collections.abc import Callable, Collection
from typing import Any

from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.dist_checkpointing.validation import parse_strict_flag

from moekit.megatron.checkpoints import old_defaults
from moekit.megatron.checkpoints.marks import checkpoint_around, refuse_on_gpu
from moekit.megatron.compat import LOAD_BASE_CHECKPOINT, repair_reading_of_shapes, start_save_helper
from moekit.megatron.patching import arguments_of, wrap_permanently

ADAPTERS = "experts.lora."
_ASKS_FOR_A_PART = ("log_all", "return_all", "ignore_all")


def guard_checkpoints() -> None:
    repair_reading_of_shapes()
    wrap_permanently(serialization, "load", _load)
    wrap_permanently(serialization, "save", _save)
    if loop := sys.modules.get("megatron.training.checkpointing"):  # which reads the other formats
        wrap_permanently(loop, LOAD_BASE_CHECKPOINT, _read_in_loop)


def sharded_tensors(state: Any) -> list[Any]:
    return [each for each in nested_values(state) if isinstance(each, ShardedTensor | ShardedTensorFactory)]


def unexpected_adapters(layer: str) -> ValueError:
    return ValueError(
        f"The checkpoint has LoRA adapters in {layer}experts, and the model has none, so they would be lost. "
        "Call add_lora before loading it."
    )


def _save(save: Callable[..., Any], sharded_state_dict: Any, checkpoint_dir: str, *args: Any, **kwargs: Any) -> Any:
    refuse_on_gpu(checkpoint_dir)
    start_save_helper()
    with old_defaults.marking(sharded_tensors(sharded_state_dict), checkpoint_dir):
        return save(sharded_state_dict, checkpoint_dir, *args, **kwargs)


def _load(load: Callable[..., Any], sharded_state_dict: Any, checkpoint_dir: str, *args: Any, **kwargs: Any) -> Any:
    refuse_on_gpu(checkpoint_dir)
    entries = sharded_tensors(sharded_state_dict)
    if any("experts." in entry.key for entry in entries):
        given = arguments_of(load, sharded_state_dict, checkpoint_dir, *args, **kwargs)
        stored = serialization.load_tensors_metadata(str(checkpoint_dir), given.get("sharded_strategy")).keys()
        old_defaults.check_stored(entries, stored, checkpoint_dir)
        if "strict" not in given or parse_strict_flag(given["strict"]).value not in _ASKS_FOR_A_PART:
            _check_adapters([entry.key for entry in entries], stored)
        # A checkpoint's adapters may have no alpha. The model then keeps its own.
        if absent := {id(each) for each in entries if each.key.endswith(f"{ADAPTERS}alpha") and each.key not in stored}:
            _, sharded_state_dict = extract_matching_values(sharded_state_dict, lambda each: id(each) in absent)
    is_checked = old_defaults.score_is_defaulted(entries)  # first, since loading replaces their tensors
    loaded = load(sharded_state_dict, checkpoint_dir, *args, **kwargs)
    if is_checked:
        old_defaults.remember_checked(loaded)
    return loaded


def _check_adapters(wanted: Collection[str], stored: Collection[str]) -> None:
    def layers(keys: Collection[str], part: str) -> set[str]:
        return {key.partition(part)[0] for key in keys if part in key}

    if bare := layers(stored, ADAPTERS) & (layers(wanted, "experts.") - layers(wanted, ADAPTERS)):
        raise unexpected_adapters(min(bare))


def _read_in_loop(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = read(*args, **kwargs)
    state, name, *_ = result
    if state is not None and isinstance(name, str) and (checkpoint := checkpoint_around(name)):
        refuse_on_gpu(checkpoint)
    return result
