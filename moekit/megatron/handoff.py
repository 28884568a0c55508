"""How a micro-batch's state gets from one stage of the layer to the next.

The layer's own forward pass hands it on as an argument. Megatron's overlap schedule and its CUDA graphs hand on
nothing but stock's tensors, and this file is for them.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moekit.moe.routed import LocalExperts


@dataclass(slots=True)
class MicrobatchState:
    """Each stage fills in what the later ones need."""

    experts: LocalExperts
    padding: Tensor | None  # [s, b]
    shape: torch.Size  # s and b
    expert_ids: Any = None  # [T, k] from `preprocess`, and [R, k] from `dispatch`
    counts: Tensor | None = None  # the dispatcher's, int64
    num_routes: int | None = None
    batch: Any = None  # the `Microbatch` of `RoutedExperts`
    gradient_order: int | None = None


def sequence_first(padding_mask: Tensor | None) -> Tensor | None:
    """Megatron gives the mask as [b, s], and the tokens as [s, b, H]."""
    return None if padding_mask is None else padding_mask.T.bool()


# From `preprocess` to `dispatch`. A CUDA graph's replay runs no Python, so the state must be in a tensor's values.


def pack(weights: Tensor, state: MicrobatchState) -> Tensor:
    """A row for each token, with its weights, ids and padding flag. The counts fill the rows below."""
    padding = weights.new_zeros(len(weights)) if state.padding is None else state.padding.to(weights.dtype)
    per_token = torch.cat([weights, state.expert_ids.to(weights.dtype), padding.reshape(-1, 1)], dim=1)
    if state.counts is None:
        return per_token
    width = per_token.shape[1]
    pieces = state.counts.view(torch.int16).to(weights.dtype)  # which a float holds exactly
    return torch.cat([per_token, F.pad(pieces, (0, -len(pieces) % width)).view(-1, width)])


def unpack(
    packed: Tensor, experts: LocalExperts, shape: torch.Size, counts_length: int
) -> tuple[Tensor, MicrobatchState]:
    """The opposite of `pack`."""
    num_tokens = shape.numel()
    k = packed.shape[1] // 2
    weights = packed[:num_tokens, :k].clone()
    _, ids, padding = packed.detach()[:num_tokens].split([k, k, 1], dim=1)
    state = MicrobatchState(experts, padding.bool().view(shape), shape, ids.long())
    if counts_length:
        state.counts = packed.new_empty(counts_length, dtype=torch.int64)
        pieces = state.counts.view(torch.int16)
        pieces.copy_(packed.detach()[num_tokens:].flatten()[: len(pieces)])
    return weights, state


# From `dispatch` on. The schedule detaches a stage's tensors, so the state is filed under the storage of one of them.
# It is freed with that storage, and so must not hold the tensor itself.
_states = WeakIdKeyDictionary()


def attach(tensor: Tensor, state: MicrobatchState) -> Tensor:
    _states[tensor.untyped_storage()] = state
    return tensor


def state_of(tensor: Tensor) -> MicrobatchState:
    if (state := _states.get(tensor.untyped_storage())) is None:
        raise ValueError("A stage of moekit's layer needs the tensors that the stage before it returned, not copies.")
    return state
