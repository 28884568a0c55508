"""The layer's forward pass as the stages that Megatron's schedules call one by one.

`route` and `preprocess` have fixed shapes and no host sync, and all that they find out is in the tensors that they
return, so that a CUDA graph can stand in for them. Each later stage is one step of `run_routed_experts`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moekit.megatron.compat import SCHEDULE_FREES_INPUTS, nvtx_is_on
from moekit.megatron.experts import MegatronExperts
from moekit.megatron.graphs.protocol import frees_input_of_graphed_preprocess, graphed_stage
from moekit.megatron.latent import projections_of
from moekit.megatron.router_slot import RouterSlot
from moekit.moe.layer import as_tokens
from moekit.moe.overlap import reserve_turn, weight_gradients_at
from moekit.moe.profiling import follow_nvtx_switch, in_stage_range
from moekit.router.router import Routing, widened, without_padding
from moekit.token_dispatcher.base import Dispatcher, LocalExperts

follow_nvtx_switch(nvtx_is_on)


class Stages:
    """Micro-batches may interleave. From `dispatch` on, a stage's tensors may be detached, but not copied."""

    config: TransformerConfig
    router: Any
    token_dispatcher: Dispatcher

    def _local_experts(self) -> LocalExperts:
        raise NotImplementedError

    def _announce(self) -> None:
        raise NotImplementedError

    @graphed_stage("route")
    @in_stage_range("route")
    def route(
        self, hidden_states: Tensor, padding_mask: Tensor | None = None, input_ids: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """[s, b, H] -> the weights and ids [T, k], in place of stock's two [T, E] tensors."""
        router = RouterSlot(self.router, self.config)
        ids, weights = router(hidden_states, sequence_first(padding_mask), input_ids=input_ids, **options)
        return weights, ids

    @graphed_stage("preprocess")
    @in_stage_range("dispatch")
    def preprocess(
        self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor, padding_mask: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, Tensor]:
        """Starts the counting. Returns the tokens [s, b, H or latent], and a `_Preprocessed` as one tensor."""
        padding = sequence_first(padding_mask)
        if latent := projections_of(self):
            hidden_states = latent.narrow(hidden_states, padding)
        tokens = as_tokens(hidden_states)
        routing = widened(Routing(routing_map, probs))
        counts = self.token_dispatcher.count(tokens, routing, self._local_experts())
        if padding is None:
            padding = tokens.new_zeros(len(tokens), dtype=torch.bool)
        tokens = tokens.clone() if frees_input_of_graphed_preprocess(self.config) else self._expendable(tokens)
        return tokens.view(hidden_states.shape), _Preprocessed(routing, padding, counts).as_tensor()

    @in_stage_range("dispatch")
    def dispatch(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Waits for the counts. Returns the rows [R, H] that this rank receives, and their weights [R, k]."""
        dispatcher = self.token_dispatcher
        tokens = hidden_states.flatten(0, -2)
        routing, padding, counts = _Preprocessed.from_tensor(probs, len(tokens), dispatcher.counts_length)
        experts = self._local_experts()
        arrival, handle = dispatcher.dispatch(tokens, routing, experts, counts)
        turn = reserve_turn(experts.module, tokens)
        received = arrival()
        note = _Note(handle, received.expert_ids, received.num_routes, padding.view(hidden_states.shape[:-1]), turn)
        return received.rows, _with_note(received.weights, note)

    @in_stage_range("experts")
    def routed_experts_compute(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        note = _note_of(probs)
        if note.expert_ids.is_cuda:  # the schedule runs this stage on another stream than the others
            note.expert_ids.record_stream(torch.cuda.current_stream())
        experts = self.token_dispatcher.with_loans(self._local_experts(), note.handle)
        with delayed_wgrad(experts.module, self.config), weight_gradients_at(note.turn, experts.module):
            rows = experts.compute(self._expendable(hidden_states), note.expert_ids, probs, note.num_routes)
        self._announce()
        return _with_note(rows, note), None

    @in_stage_range("combine")
    def combine(self, output: Tensor) -> Tensor:
        """[R, H] -> [s, b, H]."""
        note = _note_of(output)
        y = self.token_dispatcher.combine(output, note.handle)
        return _with_note(y.view(*note.padding.shape, y.shape[1]), note)

    def postprocess(self, output: Tensor, shared_expert_output: Tensor | None) -> Tensor:
        latent = projections_of(self)
        y = output if latent is None else latent.widen(output, _note_of(output).padding)
        if shared_expert_output is None:
            return y
        return y + without_padding(shared_expert_output, _note_of(output).padding)

    def _expendable(self, tokens: Tensor) -> Tensor:
        """Where the overlap schedule frees a stage's input, that must not be a tensor that is kept for backward."""
        return tokens.clone() if SCHEDULE_FREES_INPUTS and self.config.overlap_moe_expert_parallel_comm else tokens


class _Preprocessed(NamedTuple):
    """What `dispatch` needs beside the tokens. Megatron passes on one tensor, in the place of stock's `probs`."""

    routing: Routing  # [T, k]
    padding: Tensor  # [T] bool
    counts: Tensor  # the dispatcher's, int64

    def as_tensor(self) -> Tensor:
        """A row for each token, with its weights, ids and padding flag. The counts fill the rows below."""
        ids, weights = self.routing
        per_token = torch.cat([weights, ids.to(weights.dtype), self.padding.reshape(-1, 1).to(weights.dtype)], dim=1)
        width = per_token.shape[1]
        pieces = self.counts.view(torch.int16).to(weights.dtype)  # which a float holds exactly
        return torch.cat([per_token, F.pad(pieces, (0, -len(pieces) % width)).view(-1, width)])

    @classmethod
    def from_tensor(cls, tensor: Tensor, num_tokens: int, counts_length: int) -> "_Preprocessed":
        k = tensor.shape[1] // 2
        weights = tensor[:num_tokens, :k].clone()
        _, ids, padding = tensor.detach()[:num_tokens].split([k, k, 1], dim=1)
        counts = tensor.new_empty(counts_length, dtype=torch.int64)
        pieces = counts.view(torch.int16)
        pieces.copy_(tensor.detach()[num_tokens:].flatten()[: len(pieces)])
        return cls(Routing(ids.long(), weights), padding.bool().flatten(), counts)


class _Note(NamedTuple):
    """What the stages after `dispatch` need to know of a micro-batch."""

    handle: object  # only the dispatcher knows its type
    expert_ids: Tensor  # [R, k]
    num_routes: int | None
    padding: Tensor  # [s, b]
    turn: int | None  # of the weights' gradients


# Only tensors pass between the stages, and the schedule detaches them. So a note is filed under the storage of one
# of them, and goes when that does.
_notes = WeakIdKeyDictionary()


def _with_note(tensor: Tensor, note: _Note) -> Tensor:
    _notes[tensor.untyped_storage()] = note
    return tensor


def _note_of(tensor: Tensor) -> _Note:
    if (note := _notes.get(tensor.untyped_storage())) is None:
        raise ValueError("A stage of moekit's layer needs the tensors that the stage before it returned, not copies.")
    return note


def sequence_first(padding_mask: Tensor | None) -> Tensor | None:
    """Megatron gives the mask as [b, s], and the tokens as [s, b, H]."""
    return None if padding_mask is None else padding_mask.T.bool()


def delayed_wgrad(experts: object, config: TransformerConfig, anyway: bool = False) -> AbstractContextManager:
    """Stock's own experts read the config for themselves."""
    delays = config.delay_wgrad_compute or anyway
    return experts.delaying() if delays and isinstance(experts, MegatronExperts) else nullcontext()
