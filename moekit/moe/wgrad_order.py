"""`overlap_dispatch_backward_with_experts_wgrad`: run the weight-gradient GEMMs during the backward all-to-all.

Autograd runs its nodes in the reverse of the order in which they were made. So the GEMMs' node is given a sequence
number from between the start of the dispatch and the wait for it. No second stream is needed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moekit.kernels import eager
from moekit.moe.experts import GroupedMLP
from moekit.torch_internals import FSDP_STATE, sequence_nr


def reserve_wgrad_order(experts: nn.Module, tokens: Tensor) -> int | None:
    """None for experts that cannot defer the GEMMs, and under a compiler, which makes its own order."""
    if not (isinstance(experts, GroupedMLP) and torch.is_grad_enabled() and eager.is_plain(tokens)):
        return None
    if hasattr(experts, FSDP_STATE):
        raise ValueError(
            "overlap_dispatch_backward_with_experts_wgrad=True does not work with fully_shard on the experts "
            "themselves, which would reduce their gradients before they exist. Set it to False."
        )
    return reserve_sequence_nr()


def reserve_sequence_nr() -> int:
    """In backward, a node with this number runs after all nodes that are made from now on."""
    node: Any = torch.empty(0, device="cpu", requires_grad=True).clone().grad_fn
    return 0 if node is None else sequence_nr(node)  # None with gradients off


@contextmanager
def with_wgrad_order(experts: nn.Module, order: int) -> Iterator[None]:
    """It is no argument of the call, since a wrapper of `forward` need not pass unknown ones on."""
    vars(experts)["wgrad_order"] = order
    try:
        yield
    finally:
        del vars(experts)["wgrad_order"]
