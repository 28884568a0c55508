"""The experts' load in transformers' own MoE layers, which have no moekit router to count it.

A hook on the experts counts from their first call. Once a control has found the layer's router, that counts instead.
"""

from typing import Any

import torch
from torch import Tensor, nn

from moekit.kernels.eager import is_plain
from moekit.router.recompute import is_recompute
from moekit.router.statistics import LayerStats
from moekit.torch_internals import without_dispatch_modes
from moekit.transformers_internals import IS_EXPERT_PARALLEL

_ATTRIBUTE = "_moekit_load_counter"
# The names of experts' classes that have run uncounted in a compiled graph, which may serve any module of the class.
TRACED_KINDS: set[str] = set()


class ExpertLoadCounter:
    def __init__(self, experts: Any) -> None:
        weight = experts.down_proj
        self.num_experts = len(weight) if weight.ndim == 3 else experts.num_experts  # FSDP1 flattens it
        self.ep_size = 1
        self.dispatcher: object = None  # moekit's, if the layer has one
        self.is_fed_by_router = False  # instead of by the hook on the experts
        self.has_missed_calls = False
        # It changes in place in any mode, and outlives any tracing. Its last place is for ids that name no expert.
        with torch.inference_mode(False), without_dispatch_modes():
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


def has_counter(experts: Any) -> bool:
    return hasattr(experts, _ATTRIBUTE)


def counter_of(experts: Any) -> ExpertLoadCounter:
    if not has_counter(experts):
        setattr(experts, _ATTRIBUTE, ExpertLoadCounter(experts))
    return getattr(experts, _ATTRIBUTE)


def _add_unless_recomputing(counts: Tensor, ids: Tensor) -> None:
    if not is_recompute():
        places = ids.long().flatten().clamp(-1, len(counts) - 1).remainder_(len(counts))
        counts.scatter_add_(0, places, torch.ones_like(places))


# An op, so that the question is asked at each run and not once, when a graph is traced.
_add_op = torch.library.custom_op("moekit::count_expert_load", _add_unless_recomputing, mutates_args=("counts",))


def count_calls(experts: nn.Module) -> None:
    """In a hook, which sees the global ids whatever dispatcher transformers has put in the module's `forward`."""
    if not has_counter(experts):
        counter_of(experts)
        experts.register_forward_pre_hook(_count, with_kwargs=True)


def count_first_call(experts: nn.Module, ids: Tensor) -> None:
    """For experts that `set_experts_implementation` gave to moekit after they were built."""
    if torch.compiler.is_compiling():
        _note_traced(type(experts).__name__)
    elif not has_counter(experts):
        count_calls(experts)
        if getattr(experts, IS_EXPERT_PARALLEL, False):  # these ids are local
            counter_of(experts).has_missed_calls = True
        else:
            _count(experts, (), {"top_k_index": ids})


def _count(experts: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    ids = args[1] if len(args) > 1 else kwargs.get("top_k_index")
    if torch.compiler.is_compiling():
        _note_traced(type(experts).__name__)
    elif not (counter := counter_of(experts)).is_fed_by_router:
        if type(ids) is Tensor:
            counter.add(ids)
        else:
            counter.has_missed_calls = True


@torch.compiler.assume_constant_result
def _note_traced(kind: str) -> None:
    """Runs as a graph is traced. A compiled model that nobody has asked for statistics pays nothing for them."""
    TRACED_KINDS.add(kind)
