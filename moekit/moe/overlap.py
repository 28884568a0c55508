"""`overlap_dispatch_backward_with_experts_wgrad`: the weights' gradients are computed while the tokens' travel back.

Backward retraces forward from its end. So whatever has its turn between the start of the dispatch and the wait for
it runs, in backward, between the start of the way back and the wait for that. No second stream is needed.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from moekit.kernels import eager
from moekit.moe.experts import GroupedMLP

_FIELD = "overlap_dispatch_backward_with_experts_wgrad"


def reserve_turn(experts: nn.Module, tokens: Tensor) -> int | None:
    """This place in autograd's order, if `experts` want one. A compiler makes its own order."""
    wanted = isinstance(experts, GroupedMLP) and getattr(experts.config, _FIELD, False)
    if not (wanted and torch.is_grad_enabled() and eager.is_plain(tokens)):
        return None
    if hasattr(experts, "_get_fsdp_state"):
        raise ValueError(
            f"{_FIELD}=True does not work with fully_shard on the experts themselves, "
            "which would reduce their gradients before they exist. Set it to False."
        )
    return next_turn()


def next_turn() -> int:
    """This place in autograd's order. A node that is given it runs after those that are made from now on."""
    node: Any = torch.empty(0, device="cpu", requires_grad=True).clone().grad_fn
    return 0 if node is None else node._sequence_nr()  # None with gradients off


def weight_gradients_at(turn: int | None, experts: nn.Module) -> AbstractContextManager:
    """For the call of `experts`."""
    return nullcontext() if turn is None else _having_turn(turn, experts)


@contextmanager
def _having_turn(turn: int, experts: nn.Module) -> Iterator[None]:
    vars(experts)["_turn"] = turn
    try:
        yield
    finally:
        del vars(experts)["_turn"]
