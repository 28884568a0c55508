"""The load of one of transformers' own MoE layers, which has no moekit router to count it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from moekit.kernels.eager import is_plain
from moekit.router.recompute import is_recompute
from moekit.router.statistics import LayerStats

_ATTRIBUTE = "_moekit_tally"
# The names of experts' classes that have run uncounted in a compiled graph, which may serve any module of the class.
TRACED_KINDS: set[str] = set()


class Tally:
    def __init__(self, experts: Any) -> None:
        weight = experts.down_proj
        self.num_experts = len(weight) if weight.ndim == 3 else experts.num_experts  # FSDP1 flattens it
        self.ep_size = 1
        self.dispatcher: object = None  # moekit's, if the layer has one
        self.is_fed_by_router = False  # and no longer by the experts, as it is until a control meets the layer
        self.has_missed_calls = False
        # It changes in place in any mode, and outlives any tracing. Its last place is for ids that name no expert.
        with torch.inference_mode(False), _disable_current_modes():
            self.counts = torch.zeros(self.num_experts + 1, dtype=torch.int64, device="cpu")

    def move_to(self, device: torch.device) -> None:
        if self.counts.device != device and device.type != "meta":
            with torch.inference_mode(False):
                self.counts = self.counts.to(device)

    def add(self, ids: Tensor) -> None:
        """`ids` [T, k] are global."""
        if ids.is_meta:
            return
        self.move_to(ids.device)
        (_add_unless_recomputing if is_plain(ids) else _add_op)(self.counts, ids)

    def pop(self, name: str) -> LayerStats:
        counts = self.counts[:-1].to("cpu", copy=True)
        self.counts.zero_()
        return LayerStats(name=name, tokens_per_expert=counts, dropped=0, aux_loss=None, z_loss=None)


def is_transformers_experts(module: object) -> bool:
    """By what `use_experts_implementation` sets, since the core does not import transformers."""
    return {"has_gate", "is_transposed", "config"} <= vars(module).keys() and hasattr(module, "down_proj")


def has_tally(experts: Any) -> bool:
    return hasattr(experts, _ATTRIBUTE)


def tally_of(experts: Any) -> Tally:
    if not has_tally(experts):
        setattr(experts, _ATTRIBUTE, Tally(experts))
    return getattr(experts, _ATTRIBUTE)


def _add_unless_recomputing(counts: Tensor, ids: Tensor) -> None:
    if not is_recompute():
        places = ids.long().flatten().clamp(-1, len(counts) - 1).remainder_(len(counts))
        counts.scatter_add_(0, places, torch.ones_like(places))


# An op, so that the question is asked at each run and not once, when a graph is traced.
_add_op = torch.library.custom_op("moekit::add_to_tally", _add_unless_recomputing, mutates_args=("counts",))
