"""Latent experts: `up(norm(Σ w·expert(down(x))))`, with `moe_latent_size` channels between `down` and `up`.

The router and the shared expert see the whole token. Only the narrow one travels, and reaches the routed experts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moekit.config import Config, check_values, init_methods
from moekit.distributed.initialization import fill
from moekit.kernels.invariant import batch_invariant
from moekit.router.router import without_padding


class Projections(NamedTuple):
    """A layer's own modules, which keep Megatron's names there. Padding is not read, and its output is zero."""

    down: Callable[[Tensor], Tensor]
    norm: Callable[[Tensor], Tensor] | None
    up: Callable[[Tensor], Tensor]

    def batch_invariant(self, backend: str) -> "Projections":
        norm = None if self.norm is None else batch_invariant(self.norm, backend)
        return Projections(batch_invariant(self.down, backend), norm, batch_invariant(self.up, backend))

    def narrow(self, x: Tensor, padding_mask: Tensor | None) -> Tensor:
        return self.down(without_padding(x, padding_mask))

    def widen(self, y: Tensor, padding_mask: Tensor | None) -> Tensor:
        return without_padding(self.up(y if self.norm is None else self.norm(y)), padding_mask)


class Projection(nn.Linear):
    """Draws from the CPU generator, so ranks with one seed get one projection."""

    def __init__(self, inputs: int, outputs: int, config: Config, init_method: Callable[[Tensor], object]) -> None:
        nn.Module.__init__(self)  # not super(), which would draw whatever the config says
        self.in_features = inputs
        self.out_features = outputs
        self.init_method = init_method
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        bias = nn.Parameter(self.weight.new_zeros(outputs)) if config.add_bias_linear else None
        self.register_parameter("bias", bias)
        if config.perform_initialization:
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        weight = torch.empty(self.weight.shape, dtype=torch.float32, device="cpu")
        self.init_method(weight)
        fill(self.weight, weight)
        if self.bias is not None:
            self.bias.zero_()


def build_norm(config: Config, size: int, layer_norm: type = nn.LayerNorm, rms_norm: type = nn.RMSNorm) -> Any:
    check_values(config, {"layernorm_zero_centered_gamma": (False,)}, "Without Transformer Engine, the latent norm")
    kind = rms_norm if config.normalization == "RMSNorm" else layer_norm
    return kind(size, config.layernorm_epsilon, dtype=config.params_dtype)


def add_projections(layer: nn.Module, config: Config, size: int) -> None:
    first, second = init_methods(config)
    layer.fc1_latent_proj = Projection(config.hidden_size, size, config, first)
    if getattr(config, "moe_use_norm_before_up_proj", False):
        layer.fc2_norm = build_norm(config, size)
    layer.fc2_latent_proj = Projection(size, config.hidden_size, config, second)


def projections_of(layer: Any) -> Projections:
    return Projections(layer.fc1_latent_proj, getattr(layer, "fc2_norm", None), layer.fc2_latent_proj)
