"""Getting tokens to the ranks that hold their experts, and the results back. Start at base.py and all_to_all.py."""

from dataclasses import fields

from torch.distributed import ProcessGroup

from moekit.config.options import Config, MoEConfig
from moekit.token_dispatcher.all_gather import AllGatherDispatcher
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.base import Dispatcher
from moekit.token_dispatcher.local import LocalDispatcher

# Ranks may differ in these, as in how they start and in which kernels they run.
_FREE_FIELDS = ("backend", "init_method", "init_method_std", "output_layer_init_method", "perform_initialization")


def build_dispatcher(
    config: Config, group: ProcessGroup | None, backend: str = "auto", slices: int = 1, in_passes: bool = False
) -> Dispatcher:
    """`slices` is the size of expert tensor parallelism. Only the all-to-all can work `in_passes`."""
    if group is not None and group.size() == 1:
        group = None
    if group is None and not in_passes:
        return LocalDispatcher()
    values = {
        each.name: getattr(config, each.name, None) for each in fields(MoEConfig) if each.name not in _FREE_FIELDS
    }
    terms = {
        name: getattr(value, "__name__", type(value).__name__) if callable(value) else value
        for name, value in values.items()
    }
    gathers = config.moe_token_dispatcher_type == "allgather" and not in_passes
    return (AllGatherDispatcher if gathers else AllToAllDispatcher)(
        config.num_moe_experts, group, backend, slices, terms
    )
