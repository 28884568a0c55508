"""Megatron's own modules in place of Transformer Engine's, in a process that has imported Megatron without that.

Parameters keep Transformer Engine's names. It shares no code with a rehearsal's stand-in for the package.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions import transformer_engine as te
from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig, multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from moekit.megatron.patching import Patches


class NormedLinear(ColumnParallelLinear):
    """`TELayerNormColumnParallelLinear`: a norm and a linear in one module."""

    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)

        def norm_parameter(value: float) -> nn.Parameter:
            parameter = nn.Parameter(torch.full((input_size,), value, dtype=config.params_dtype))
            vars(parameter)["sequence_parallel"] = config.sequence_parallel  # finalize_model_grads sums these
            return parameter

        self.layer_norm_weight = norm_parameter(1)
        self.layer_norm_bias = None if config.normalization == "RMSNorm" else norm_parameter(0)
        for name in ("weight", "bias"):  # they come last in Transformer Engine, and optimizer state is saved by order
            parameter = getattr(self, name)
            delattr(self, name)
            self.register_parameter(name, parameter)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        weight = self.layer_norm_weight
        if self.layer_norm_bias is None:
            x = F.rms_norm(x, weight.shape, weight, self.config.layernorm_epsilon)
        else:
            x = F.layer_norm(x, weight.shape, weight, self.layer_norm_bias, self.config.layernorm_epsilon)
        return super().forward(x)


_STAND_INS = (
    (te.TELayerNormColumnParallelLinear, NormedLinear),
    (te.TEColumnParallelLinear, ColumnParallelLinear),
    (te.TERowParallelLinear, RowParallelLinear),
    (te.TEDotProductAttention, DotProductAttention),
    (FusedLayerNorm, WrappedTorchNorm),  # Apex's, which such a spec takes for queries and keys
)


def stand_ins() -> Patches:
    def torch_norm(cls: type, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: Any) -> nn.Module:
        return WrappedTorchNorm(config, hidden_size, eps)

    yield te.TENorm, "__new__", torch_norm
    yield from local_latent_attention()
    for name in ("QuantizedTensor", "TELinear"):  # Megatron sets them to None, and then gives them to `isinstance`
        yield multi_latent_attention, name, ()
    for layer in (TransformerLayer, MultiTokenPredictionLayer):
        yield layer, "__init__", _built_from_stand_ins(layer.__init__)


def local_latent_attention() -> Patches:
    """Lets the local spec build latent attention, which stock's cannot on any device."""
    real_attention_init = DotProductAttention.__init__

    def attention_init(
        attention: Any, *args: Any, k_channels: int | None = None, v_channels: int | None = None, **kwargs: Any
    ) -> None:
        """Latent attention passes the widths of its heads, which only Transformer Engine's attention takes."""
        real_attention_init(attention, *args, **kwargs)
        if v_channels:  # it also passes its own softmax scale, so k_channels is not needed
            attention.hidden_size_per_partition = v_channels * attention.num_attention_heads_per_partition

    yield DotProductAttention, "__init__", attention_init


def _built_from_stand_ins(real_init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(real_init)
    def init(layer: nn.Module, config: TransformerConfig, submodules: Any, *args: Any, **kwargs: Any) -> None:
        real_init(layer, config, _replaced(submodules), *args, **kwargs)

    return init


def _replaced(slot: Any) -> Any:
    """A copy, since the spec itself is saved with each checkpoint."""
    for original, stand_in in _STAND_INS:
        if slot is original:
            return stand_in
    if type(slot) is functools.partial:
        keywords = {name: _replaced(value) for name, value in slot.keywords.items()}
        return functools.partial(_replaced(slot.func), *slot.args, **keywords)
    if dataclasses.is_dataclass(slot) and not isinstance(slot, type):
        clone = copy.copy(slot)
        vars(clone).update({name: _replaced(value) for name, value in vars(slot).items()})
        return clone
    return slot
