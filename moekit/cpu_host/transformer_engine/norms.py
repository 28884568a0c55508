"""Transformer Engine's norms, and the entry that each of its modules has in a state dict."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class WithExtraState(nn.Module):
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


def norm_parameters(
    size: int, has_bias: bool, zero_centered: bool, sequence_parallel: bool, **factory: Any
) -> tuple[nn.Parameter, nn.Parameter | None]:
    def filled(value: float) -> nn.Parameter:
        parameter = nn.Parameter(torch.full((size,), value, **factory))
        vars(parameter)["sequence_parallel"] = sequence_parallel  # finalize_model_grads sums these
        return parameter

    return filled(0.0 if zero_centered else 1.0), filled(0.0) if has_bias else None


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool) -> Tensor:
    """RMSNorm where there is no bias. It computes in at least fp32."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    scale = weight.to(dtype) + 1 if zero_centered else weight.to(dtype)
    if bias is None:
        return F.rms_norm(x.to(dtype), weight.shape, scale, eps).to(weight.dtype)
    return F.layer_norm(x.to(dtype), weight.shape, scale, bias.to(dtype), eps).to(weight.dtype)


class _Norm(WithExtraState):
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
        self.weight, bias = norm_parameters(
            size, self.has_bias, zero_centered_gamma, sequence_parallel, dtype=params_dtype, device=device
        )
        if bias is not None:
            self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return normalize(x, self.weight, self.bias if self.has_bias else None, self.eps, self.zero_centered_gamma)


class LayerNorm(_Norm):
    has_bias = True


class RMSNorm(_Norm):
    has_bias = False
