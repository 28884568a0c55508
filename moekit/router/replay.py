"""Routing with ids that were chosen earlier. The weights still come from today's logits, so the router learns."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.activations import working_dtype
from moekit.kernels.op import check_ids
from moekit.kernels.routing import Rule, fill_padding, scores_of, weights_of
from moekit.router.statistics import is_recompute


def force(logits: Tensor, padding: Tensor | None, ids: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """The ids and weights [T, k] for `ids` [..., k], in which -1 is no expert."""
    (count, num_experts), k = logits.shape, rule.k
    if ids.dtype not in (torch.int64, torch.int32, torch.int16) or ids.shape[-1:] != (k,) or ids.numel() != count * k:
        raise ValueError(f"expert_ids must be integers [{count}, {k}], but are {ids.dtype} {list(ids.shape)}.")
    ids = fill_padding(ids.reshape(count, k).to(logits.device, torch.int64), padding, -1)
    if not torch.compiler.is_compiling():
        check_ids(ids, num_experts, ids.numel())
    scores = scores_of(logits.to(working_dtype(logits.dtype)), rule)
    nothing = torch.finfo(scores.dtype).min if rule.score == "softmax" and rule.normalises else 0
    weights = weights_of(F.pad(scores, (1, 0), value=nothing), ids + 1, rule)
    return ids, weights.masked_fill(ids < 0, 0)


class Tape:
    """One router's part in `record_routing` and `replay_routing`."""

    def __init__(self) -> None:
        self.name = ""  # of the layer
        self.recording: dict[str, Tensor] | None = None
        self.playing: Tensor | None = None
        self.last_call_played = False

    def note(self, ids: Tensor) -> Tensor | None:
        """Given the router's own choice, returns the ids to use instead."""
        if self.recording is None and self.playing is None and not self.last_call_played:
            return None
        if is_recompute():
            if self.last_call_played and self.playing is None:
                raise RuntimeError("A checkpointed layer would route anew. Call backward inside `replay_routing`.")
            return self.playing if self.last_call_played else None
        self.last_call_played = self.playing is not None
        if self.recording is not None:
            if self.name in self.recording:
                raise RuntimeError(f"Layer {self.name!r} ran twice in one `record_routing`. Use one for each pass.")
            self.recording[self.name] = ids if self.playing is None else self.playing
        return self.playing
