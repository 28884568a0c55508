"""Choosing a layer's dispatcher, once, as the layer is built."""

import copy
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
_COMMON_FIELDS = tuple(field.name for field in fields(MoEConfig) if field.name not in _FREE_FIELDS)


def build_dispatcher(
    config: Config,
    spec: MoESpec,
    placement: ExpertPlacement,
    group: ProcessGroup | None,
    counting_group: ProcessGroup | None = None,
) -> Dispatcher:
    """`group` has all the ranks of `placement`, and so has `counting_group`."""
    must_agree = _Terms(config, spec.max_rows_per_pass)
    arguments = (placement, group, spec.dispatcher_backend, must_agree, counting_group)
    if spec.max_rows_per_pass:
        return BoundedPasses(AllToAllDispatcher(*arguments), spec.max_rows_per_pass)
    if placement.num_ranks == 1:
        return LocalDispatcher()
    if spec.dispatcher_type == "allgather":
        return AllGatherDispatcher(*arguments)
    return AllToAllDispatcher(*arguments)


class _Terms:
    """What the ranks must agree on. A script may change its config between calls."""

    def __init__(self, config: Config, max_rows_per_pass: int | None) -> None:
        self._config = config
        self._max_rows_per_pass = max_rows_per_pass
        self._values: list[Any] = []
        self._terms: dict[str, Any] = {}

    def __call__(self) -> dict[str, Any]:
        values = [getattr(self._config, name, None) for name in _COMMON_FIELDS]
        if values != self._values:
            self._values = [copy.copy(each) if isinstance(each, list) else each for each in values]
            self._terms = dict(zip(_COMMON_FIELDS, map(_comparable, self._values), strict=True))
            self._terms["max_rows_per_pass"] = self._max_rows_per_pass
        return self._terms


def _comparable(value: Any) -> Any:
    return getattr(value, "__name__", type(value).__name__) if callable(value) else value
