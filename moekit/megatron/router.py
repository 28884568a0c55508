"""moekit's router, tied to Megatron's loss scale and log."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from moekit.megatron.compat import log_loss
from moekit.router import router
from moekit.router.statistics import backward_may_follow, is_recompute


class Router(router.Router):
    """`moekit.Router`, with its losses scaled by Megatron's schedules and shown in Megatron's log."""

    config: TransformerConfig

    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.layer_number: int | None = None
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel
            if getattr(config, "moe_router_skip_muon", False):
                vars(parameter)["use_muon"] = False

    def set_layer_number(self, layer_number: int) -> None:
        self.layer_number = layer_number

    def _attach_loss(self, carrier: Tensor, loss: Tensor) -> Tensor:
        return MoEAuxLossAutoScaler.apply(carrier, loss)

    def _set_loss_scale(self, scale: float | Tensor) -> None:
        # Megatron keeps the first tensor that it is given, and later copies a [1] tensor into it.
        own = torch.as_tensor(scale, dtype=torch.float32, device=self.weight.device).reshape(1).clone()
        MoEAuxLossAutoScaler.main_loss_backward_scale = own

    def _log_losses(self, aux: Tensor, z: Tensor) -> None:
        # As stock, whose log is divided by the number of trained micro-batches.
        if is_recompute() or not backward_may_follow():
            return
        if self._aux_coefficient():
            log_loss("load_balancing_loss", aux, self.layer_number, self.config.num_layers)
        if self.config.moe_z_loss_coeff:
            log_loss("z_loss", z, self.layer_number, self.config.num_layers)
