"""The layer's forward pass as the stages that Megatron's overlap schedule calls one by one."""

from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moekit.megatron.experts import MegatronExperts
from moekit.moe.layer import Parts, as_tokens, is_training, without_padding
from moekit.router.router import Routing
from moekit.token_dispatcher.base import Parcel

# Only tensors pass between the stages, and the schedule detaches them. So what a micro-batch's later stages need is
# filed under the storage of one of them, and goes when that does.
_notes = WeakIdKeyDictionary()


class Stages:
    """Micro-batches may interleave. A stage takes the last one's tensors, which may be detached but not copied."""

    config: TransformerConfig

    def _parts(self) -> Parts:
        raise NotImplementedError

    def route(
        self, hidden_states: Tensor, padding_mask: Tensor | None = None, input_ids: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns the weights and ids [T, k], in place of stock's two [T, E] tensors."""
        padding = sequence_first(padding_mask)
        ids, weights = self._parts().router(hidden_states, padding, as_ids=True, **options)
        return weights, ids

    def preprocess(
        self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor, padding_mask: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, Tensor]:
        parts = self._parts()
        if parts.max_rows_per_pass:
            raise ValueError("max_rows_per_pass needs the layer's own forward, and cannot run in stages.")
        parcel = parts.dispatcher.pack(
            as_tokens(hidden_states), Routing(routing_map, probs), is_training(parts.experts)
        )
        padding = sequence_first(padding_mask)
        return parcel.rows, _with_note(parcel.routes, parcel.handle, hidden_states.shape, padding)

    def dispatch(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        note = _note_of(probs)
        rows, routes, _ = self._parts().dispatcher.send(Parcel(hidden_states, probs, note[0]))()
        return rows, _with_note(routes, *note)

    def routed_experts_compute(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        parts, note = self._parts(), _note_of(probs)
        if self.config.overlap_moe_expert_parallel_comm:
            hidden_states = hidden_states.clone()  # the schedule frees this stage's input, and the experts keep theirs
        with delayed_wgrad(parts.experts, self.config):
            rows = parts.compute(*parts.dispatcher.open(Parcel(hidden_states, probs, note[0]))[:4])
        return _with_note(rows, *note), None

    def combine(self, output: Tensor) -> Tensor:
        note = _note_of(output)
        return _with_note(self._parts().dispatcher.send_back(output, note[0]), *note)

    def postprocess(self, output: Tensor, shared_expert_output: Tensor | None) -> Tensor:
        handle, shape, padding = _note_of(output)
        for each in (*(handle if isinstance(handle, tuple) else ()), padding):
            if isinstance(each, Tensor) and each.is_cuda:  # the schedule runs this stage on another stream
                each.record_stream(torch.cuda.current_stream())
        y = self._parts().dispatcher.unpack(output, handle).view(shape)
        return y if shared_expert_output is None else y + without_padding(shared_expert_output, padding)


def sequence_first(padding_mask: Tensor | None) -> Tensor | None:
    """Megatron gives the mask as [b, s], and the tokens as [s, b, H]."""
    return None if padding_mask is None else padding_mask.T.bool()


def delayed_wgrad(experts: object, config: TransformerConfig) -> Any:
    """Stock's own experts read the config for themselves."""
    return experts.delaying() if config.delay_wgrad_compute and isinstance(experts, MegatronExperts) else nullcontext()


def _with_note(tensor: Tensor, *note: Any) -> Tensor:
    _notes[tensor.untyped_storage()] = note
    return tensor


def _note_of(tensor: Tensor) -> tuple[Any, ...]:
    if (note := _notes.get(tensor.untyped_storage())) is None:
        raise ValueError("A stage of moekit's layer needs the tensors that the stage before it returned, not copies.")
    return note
