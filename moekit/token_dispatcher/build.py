"""Choosing a layer's dispatcher, once, as the layer is built. From the outside in, its parts are:

lending.py      which rank computes a route     max_rank_load
passes.py       how many rows travel at once    max_rows_per_pass
quantised.py    what a row is on the wire       dispatch_dtype
all_to_all.py   which way a row takes           or two_level.py for ranks_per_node, and static.py
"""

import copy
from dataclasses import fields
from functools import partial
from typing import Any

from torch.distributed import ProcessGroup

from moekit.config import Config, DispatchOptions, MoEConfig
from moekit.distributed.placement import ExpertPlacement
from moekit.token_dispatcher.all_gather import AllGatherDispatcher
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.base import Dispatcher
from moekit.token_dispatcher.lending import LendingDispatcher
from moekit.token_dispatcher.local import LocalDispatcher
from moekit.token_dispatcher.passes import BoundedPasses
from moekit.token_dispatcher.quantised import QuantisedDispatcher
from moekit.token_dispatcher.static import StaticDispatcher, StaticTwoLevelDispatcher
from moekit.token_dispatcher.two_level import TwoLevelDispatcher

# Ranks may differ in these: in how they start, which kernels they run, and where they keep their activations.
_FREE_FIELDS = (
    *("init_method", "init_method_std", "output_layer_init_method", "perform_initialization"),
    *("init_model_with_meta_device", "backend"),
    *("fine_grained_activation_offloading", "offload_modules", "min_offloaded_tensor_size"),
)
_COMMON_FIELDS = tuple(field.name for field in fields(MoEConfig) if field.name not in _FREE_FIELDS)


def build_dispatcher(
    config: "Config | None",
    options: DispatchOptions,
    placement: ExpertPlacement,
    group: ProcessGroup | None,
    backend: str = "auto",
    counting_group: ProcessGroup | None = None,
) -> Dispatcher:
    """`group` has all the ranks of `placement`, and so has `counting_group`. transformers' experts have no `config`."""
    if placement.num_ranks == 1:  # nothing travels
        options = DispatchOptions(max_rows_per_pass=options.max_rows_per_pass)
    arguments = (group, backend, _Terms(config, options), counting_group)
    if not options.switched_on():
        if placement.num_ranks == 1:
            return LocalDispatcher()
        if config is not None and config.moe_token_dispatcher_type == "allgather":
            return AllGatherDispatcher(placement, *arguments)
    build = partial(_without_lending, options, arguments)
    if options.max_rank_load and placement.ep_size > 1:
        return LendingDispatcher(build, placement, options.max_rank_load, backend)
    return build(placement, 0)


def _without_lending(
    options: DispatchOptions, arguments: tuple, placement: ExpertPlacement, extra_counts: int
) -> Dispatcher:
    kind: Any = StaticDispatcher if options.static_dispatch else AllToAllDispatcher
    if options.ranks_per_node:
        kind = StaticTwoLevelDispatcher if options.static_dispatch else TwoLevelDispatcher
        kind = partial(kind, ranks_per_node=options.ranks_per_node)
    inner = kind(placement, *arguments, extra_counts=extra_counts)
    if options.max_rows_per_pass:
        return BoundedPasses(inner, options.max_rows_per_pass, quantised=options.dispatch_dtype == "fp8")
    return QuantisedDispatcher(inner) if options.dispatch_dtype == "fp8" else inner


class _Terms:
    """What the ranks must agree on. A script may change its config between calls."""

    def __init__(self, config: "Config | None", options: DispatchOptions) -> None:
        self._config = config
        self._options = options
        self._values: list[Any] = []
        self._terms: dict[str, Any] = {}

    def __call__(self) -> dict[str, Any]:
        values = [getattr(self._config, name, None) for name in _COMMON_FIELDS]
        if values != self._values:
            self._values = [copy.copy(each) if isinstance(each, list) else each for each in values]
            self._terms = dict(zip(_COMMON_FIELDS, map(_comparable, self._values), strict=True)) | vars(self._options)
        return self._terms


def _comparable(value: Any) -> Any:
    return getattr(value, "__name__", type(value).__name__) if callable(value) else value
