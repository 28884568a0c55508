"""Counting a layer's routes from its first call, before `collect_stats` has met the model and found its router."""

from typing import Any

import torch
from torch import Tensor, nn

from moekit.router.tally import TRACED_KINDS, has_tally, tally_of


def count_calls(experts: nn.Module) -> None:
    """In a hook, which sees the global ids whatever dispatcher transformers has put in the module's `forward`."""
    if not has_tally(experts):
        tally_of(experts)
        experts.register_forward_pre_hook(_count, with_kwargs=True)


def count_first_call(experts: nn.Module, ids: Tensor) -> None:
    """For experts that `set_experts_implementation` gave to moekit after they were built."""
    if torch.compiler.is_compiling():
        _note_traced(type(experts).__name__)
    elif not has_tally(experts):
        count_calls(experts)
        if getattr(experts, "_is_expert_parallel", False):  # these ids are local
            tally_of(experts).has_missed_calls = True
        else:
            _count(experts, (), {"top_k_index": ids})


def _count(experts: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    ids = args[1] if len(args) > 1 else kwargs.get("top_k_index")
    if torch.compiler.is_compiling():
        _note_traced(type(experts).__name__)
    elif not (tally := tally_of(experts)).is_fed_by_router:
        if type(ids) is Tensor:
            tally.add(ids)
        else:
            tally.has_missed_calls = True


@torch.compiler.assume_constant_result
def _note_traced(kind: str) -> None:
    """Runs as a graph is traced. A compiled model that nobody has asked for statistics pays nothing for them."""
    TRACED_KINDS.add(kind)
