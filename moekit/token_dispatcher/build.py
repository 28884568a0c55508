"""Choosing a layer's dispatcher, once, as the layer is built."""

from typing import Any

from torch.distributed import ProcessGroup

from moekit.config import Config, DispatchOptions
from moekit.distributed.placement import ExpertPlacement
from moekit.token_dispatcher.all_gather import AllGatherDispatcher
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.base import Dispatcher, LocalDispatcher
from moekit.token_dispatcher.pieces import PiecewiseDispatcher
from moekit.token_dispatcher.static import StaticDispatcher
from moekit.token_dispatcher.tree import check_layout


def build_dispatcher(
    placement: ExpertPlacement,
    group: ProcessGroup | None,
    options: DispatchOptions,
    config: "Config | None",
    to_replicas: bool = False,
    **keywords: Any,
) -> Dispatcher:
    """`AllToAllDispatcher` describes the arguments."""
    if options.moe_ep_invariant_combine:
        check_layout(placement.ep_size, placement.tp_size, options, config)
    if placement.num_ranks == 1:
        return LocalDispatcher()
    kind = AllToAllDispatcher
    if options.static_dispatch:
        kind = StaticDispatcher
    elif to_replicas and options.moe_ep_invariant_combine:
        kind = PiecewiseDispatcher
    elif config is not None and config.moe_token_dispatcher_type == "allgather" and not options.switched_on():
        kind = AllGatherDispatcher
    return kind(placement, group, options, config=config, **keywords)
