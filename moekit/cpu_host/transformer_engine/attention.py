"""Transformer Engine's attention. Shapes: B sequences, N heads, Q queries, K keys, D the width of a head."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.cpu_host.transformer_engine.norms import WithExtraState


class DotProductAttention(WithExtraState):
    """It has no context parallelism. An option that it does not know is a `TypeError`, as it may change the maths."""

    cp_group = None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        *,
        attention_dropout: float = 0.0,
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        softcap: float = 0.0,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        layer_number: int = 1,
        num_gqa_groups: int | None = None,  # the tensors show it
        attention_type: str = "self",
        tp_group: object = None,
    ) -> None:
        super().__init__()
        self.attention_dropout = attention_dropout
        self.attn_mask_type = attn_mask_type
        self.window_size = window_size or (-1, -1)
        self.softmax_scale = softmax_scale
        self.softcap = softcap
        self.layer_number = layer_number
        self._get_tracker = None if sequence_parallel else get_rng_state_tracker
        sinks = torch.zeros(num_attention_heads // tp_size)
        self.softmax_offset = {"vanilla": None, "off-by-one": sinks, "learnable": nn.Parameter(sinks)}[softmax_type]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        *,
        attn_mask_type: str | None = None,
        qkv_format: str | None = None,
        core_attention_bias: Tensor | None = None,
        **packing: Any,
    ) -> Tensor:
        """The layouts are "sbhd", "bshd", and "thd" for packed sequences. The output's heads are flattened."""
        if packing.get("window_size") is not None or packing.get("alibi_slopes") is not None:
            raise TypeError("A rehearsal's attention takes no window_size or alibi_slopes in a call.")
        kind = attn_mask_type or self.attn_mask_type
        layout = qkv_format or "sbhd"
        if layout == "thd":
            return self._packed(query, key, value, kind, packing)
        hidden = None  # True where a query does not see a key. The other kinds of mask ignore the tensor
        if attention_mask is not None and ("padding" in kind or kind == "arbitrary"):
            hidden = attention_mask[1] if isinstance(attention_mask, tuple) else attention_mask
        if layout == "bshd":
            return self._attend(query, key, value, kind, hidden, core_attention_bias)
        q, k, v = (each.transpose(0, 1) for each in (query, key, value))
        return self._attend(q, k, v, kind, hidden, core_attention_bias).transpose(0, 1).contiguous()

    def _packed(self, query: Tensor, key: Tensor, value: Tensor, kind: str, packing: dict[str, Any]) -> Tensor:
        def spans(side: str) -> list[slice]:
            ends = packing[f"cu_seqlens_{side}"]
            padded = packing.get(f"cu_seqlens_{side}_padded")
            starts = (ends if padded is None else padded).tolist()
            return [slice(start, start + b - a) for start, (a, b) in zip(starts, pairwise(ends.tolist()), strict=False)]

        output = value.new_zeros(len(query), query.shape[1] * value.shape[2])
        for own, seen in zip(spans("q"), spans("kv"), strict=True):
            output[own] = self._attend(query[None, own], key[None, seen], value[None, seen], kind)[0]
        return output

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kind: str,
        hidden: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """From [B, Q or K, heads, D] to [B, Q, N * D]."""
        dtype = torch.promote_types(query.dtype, torch.float32)
        heads = query.shape[2]
        q, k, v = (each.to(dtype).repeat_interleave(heads // each.shape[2], 2) for each in (query, key, value))
        scores = torch.einsum("bqnd,bknd->bnqk", q, k) * (self.softmax_scale or q.shape[-1] ** -0.5)
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if bias is not None:
            scores = scores + bias
        unseen = self._out_of_reach(*scores.shape[2:], kind=kind)
        scores = scores.masked_fill(unseen if hidden is None else unseen | hidden, torch.finfo(dtype).min)
        if self.softmax_offset is not None:  # a sink: one more logit for each head, with no value
            scores = torch.cat([scores, self.softmax_offset.to(dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
        with self._get_tracker().fork() if self._get_tracker else nullcontext():
            probs = F.dropout(scores.softmax(3)[..., : k.shape[1]], self.attention_dropout, self.training)
        return torch.einsum("bnqk,bknd->bqnd", probs, v).flatten(2).to(query.dtype)

    def _out_of_reach(self, num_queries: int, num_keys: int, *, kind: str) -> Tensor:
        """[Q, K]. The last query is at the last key, but for a plain causal mask, where the first is at the first."""
        offset = 0 if kind.endswith("causal") else num_keys - num_queries
        ahead = torch.arange(num_keys) - torch.arange(num_queries)[:, None] - offset
        left, right = self.window_size
        if "causal" in kind:
            right = 0
        return ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
