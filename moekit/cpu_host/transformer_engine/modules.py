"""Transformer Engine's norms, linears and attention, in plain torch and with no quantisation.

Parameters are registered in its order, by which optimizer state is saved.
Shapes: B sequences, N heads, Q queries, K keys, D the width of a head.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup


class _WithExtraState(nn.Module):
    """On a GPU `_extra_state` holds FP8's scales, and is empty without FP8."""

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: object) -> None:
        pass

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Megatron would decode a grouped linear's scales, of which it has an entry for each expert."""
        own = f"{prefix}_extra_state"
        for key in [key for key in state_dict if key.startswith(own)]:
            del state_dict[key]
        state_dict[own] = self.get_extra_state()
        super()._load_from_state_dict(state_dict, prefix, *args)


def _norm_parameters(
    size: int, has_bias: bool, zero_centered: bool, sequence_parallel: bool, **factory: Any
) -> tuple[nn.Parameter, nn.Parameter | None]:
    def filled(value: float) -> nn.Parameter:
        parameter = nn.Parameter(torch.full((size,), value, **factory))
        vars(parameter)["sequence_parallel"] = sequence_parallel  # finalize_model_grads sums these
        return parameter

    return filled(0.0 if zero_centered else 1.0), filled(0.0) if has_bias else None


def _normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool) -> Tensor:
    """RMSNorm where there is no bias. It computes in at least fp32."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    scale = weight.to(dtype) + 1 if zero_centered else weight.to(dtype)
    if bias is None:
        return F.rms_norm(x.to(dtype), weight.shape, scale, eps).to(weight.dtype)
    return F.layer_norm(x.to(dtype), weight.shape, scale, bias.to(dtype), eps).to(weight.dtype)


class _Norm(_WithExtraState):
    has_bias: bool

    def __init__(
        self,
        normalized_shape: int | None = None,
        eps: float = 1e-5,
        *,
        hidden_size: int = 0,  # its older name
        sequence_parallel: bool = False,
        zero_centered_gamma: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.zero_centered_gamma = zero_centered_gamma
        self.sequence_parallel = sequence_parallel
        size = normalized_shape or hidden_size
        self.weight, bias = _norm_parameters(
            size, self.has_bias, zero_centered_gamma, sequence_parallel, dtype=params_dtype, device=device
        )
        if bias is not None:
            self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return _normalize(x, self.weight, self.bias if self.has_bias else None, self.eps, self.zero_centered_gamma)


class LayerNorm(_Norm):
    has_bias = True


class RMSNorm(_Norm):
    has_bias = False


class _Linears(_WithExtraState):
    """Any number of matrices of one shape, each with its bias. The keywords that it ignores choose kernels."""

    fp8 = False
    fp8_calibration = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        init_method: Callable[[Tensor], object] | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.tp_group = tp_group
        self.tp_size = tp_size if tp_group is None else tp_group.size()
        self.parallel_mode = parallel_mode  # read at each call: Megatron unsets it to overlap the shared expert
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.in_features = in_features // (self.tp_size if parallel_mode == "row" else 1)
        self.out_features = out_features // (self.tp_size if parallel_mode == "column" else 1)
        self.use_bias = bias
        self.return_bias = return_bias
        self.fp8_meta = {"fp8_checkpoint": False}
        self.param_init_meta: dict[str, object] = {}
        self._factory: dict[str, Any] = {"dtype": params_dtype, "device": device}
        self._init_method = init_method or (lambda weight: nn.init.normal_(weight, std=0.023))
        self._get_tracker = get_rng_state_tracker
        self._tracker_name = (rng_tracker_name,) if rng_tracker_name else ()

    def _add_matrix(self, suffix: str = "") -> None:
        weight = nn.Parameter(torch.empty(self.out_features, self.in_features, **self._factory))
        with self._get_tracker().fork(*self._tracker_name) if self._get_tracker else nullcontext(), torch.no_grad():
            self._init_method(weight)
        _mark_split(weight, 1 if self.parallel_mode == "row" else 0)
        setattr(self, f"weight{suffix}", weight)
        if not self.use_bias:
            setattr(self, f"bias{suffix}", torch.empty(0, **self._factory))
            return
        bias = nn.Parameter(torch.zeros(self.out_features, **self._factory))
        if self.parallel_mode == "column":
            _mark_split(bias, 0)
        elif self.parallel_mode == "row":
            vars(bias)["sequence_parallel"] = self.sequence_parallel
        setattr(self, f"bias{suffix}", bias)

    def _multiply(self, x: Tensor, suffix: str = "") -> Tensor:
        from megatron.core import tensor_parallel  # which imports this module

        mode = self.parallel_mode if self.tp_size > 1 else None
        weight = getattr(self, f"weight{suffix}")
        bias = getattr(self, f"bias{suffix}") if self.use_bias and not self.return_bias else None
        if mode == "column" and self.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(x, group=self.tp_group)
        elif mode == "column":
            x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self.tp_group)
        # The clones are no views: Megatron may change a linear's output in place, or free it.
        if mode != "row":
            return F.linear(x, weight, bias).clone()
        if self.sequence_parallel:
            y = tensor_parallel.reduce_scatter_to_sequence_parallel_region(F.linear(x, weight), group=self.tp_group)
        else:
            y = tensor_parallel.reduce_from_tensor_model_parallel_region(F.linear(x, weight), group=self.tp_group)
        return y.clone() if bias is None else y + bias

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        pass


def _mark_split(parameter: nn.Parameter, dim: int) -> None:
    vars(parameter).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=1)


class Linear(_Linears):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self._add_matrix()

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        y = self._multiply(x)
        return (y, self.bias) if self.return_bias else y


class LayerNormLinear(_Linears):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.eps = eps
        self.normalization = normalization
        self.zero_centered_gamma = zero_centered_gamma
        self.return_layernorm_output = return_layernorm_output  # adapters set it, to get their input
        self.layer_norm_weight, self.layer_norm_bias = _norm_parameters(
            in_features, normalization != "RMSNorm", zero_centered_gamma, self.sequence_parallel, **self._factory
        )
        self._add_matrix()

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        normed = _normalize(x, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        y = self._multiply(normed)
        more = [self.bias] * self.return_bias + [normed] * self.return_layernorm_output
        return (y, *more) if more else y


class GroupedLinear(_Linears):
    """`weight0`, `bias0`, `weight1` and so on. Megatron gives it each rank's own share of the widths."""

    def __init__(self, num_gemms: int, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self.num_gemms = num_gemms
        for index in range(num_gemms):
            self._add_matrix(str(index))

    def forward(self, x: Tensor, m_splits: Sequence[int], is_first_microbatch: bool | None = None) -> Any:
        groups = x.flatten(0, -2).split([int(count) for count in m_splits])
        y = torch.cat([self._multiply(rows, str(index)) for index, rows in enumerate(groups)])
        if x.ndim != 2:
            y = y.unflatten(0, x.shape[:-1])
        return (y, [getattr(self, f"bias{index}") for index in range(self.num_gemms)]) if self.return_bias else y


class DotProductAttention(_WithExtraState):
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
