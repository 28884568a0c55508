"""Choosing a layer's dispatcher, once, as the layer is built."""

from dataclasses import fields
from typing import Any

from torch.distributed import ProcessGroup

from moekit.config import Config, MoEConfig, MoESpec
from moekit.distributed.placement import ExpertPlacement
from moekit.token_dispatcher.all_gather import AllGatherDispatcher
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.base import Dispatcher
from moekit.token_dispatcher.local import LocalDispatcher
from moekit.token_dispatcher.passes import BoundedPasses

# Ranks may differ in these, as in how they start and in which kernels they run.
_FREE_FIELDS = ("backend", "init_method", "init_method_std", "output_layer_init_method", "perform_initialization")


def build_dispatcher(
    config: Config,
    spec: MoESpec,
    placement: ExpertPlacement,
    group: ProcessGroup | None,
    counting_group: ProcessGroup | None = None,
) -> Dispatcher:
    """`group` has all the ranks of `placement`, and so has `counting_group`."""
    must_agree = _fields_to_agree_on(config) | {"max_rows_per_pass": spec.max_rows_per_pass}
    arguments = (placement, group, spec.dispatcher_backend, must_agree, counting_group)
    if spec.max_rows_per_pass:
        return BoundedPasses(AllToAllDispatcher(*arguments), spec.max_rows_per_pass)
    if placement.num_ranks == 1:
        return LocalDispatcher()
    if spec.dispatcher_type == "allgather":
        return AllGatherDispatcher(*arguments)
    return AllToAllDispatcher(*arguments)


def _fields_to_agree_on(config: Config) -> dict[str, Any]:
    values = {}
    for field in fields(MoEConfig):
        if field.name not in _FREE_FIELDS:
            value = getattr(config, field.name, None)
            values[field.name] = getattr(value, "__name__", type(value).__name__) if callable(value) else value
    return values
