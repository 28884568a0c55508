"""The router's losses with Megatron's token order, loss scale and log."""

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.config import balance_coefficients
from moekit.megatron.compat import LossGroups, log_loss, per_token_factor
from moekit.router import balancer
from moekit.router.batch import Batch, Count
from moekit.router.recompute import backward_may_follow, is_recompute

_LOGGED_AS = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
    "z_loss": "z_loss",
}


class Balancer(balancer.Balancer):
    """The input is [s, b, H]."""

    config: TransformerConfig

    def __init__(
        self, config: TransformerConfig, sequence_group: ProcessGroup | None, batch_group: ProcessGroup | None
    ) -> None:
        super().__init__(config, sequence_group, batch_group)
        self.layer_number: int | None = None  # in the log
        self.repeats = 1  # how often one micro-batch goes through the layer

    def positions(self, shape: torch.Size, device: torch.device) -> tuple[Tensor, int]:
        places = torch.arange(shape.numel(), device=device)
        return places.view(self.num_sequences(shape), shape[0]).T.flatten(), shape[0]

    def num_sequences(self, shape: torch.Size) -> int:
        return shape[1:].numel()

    def z_divisor(self, batch: Batch, group_tokens: Count) -> Count:
        """Stock takes the mean of the ranks' means."""
        return batch.num_tokens * self.splits

    def factor(self, name: str, batch: Batch, group_tokens: Count) -> Tensor | float:
        tokens: Count = 1
        if batch.options.per_token_loss:
            tokens = per_token_factor(
                name, batch.num_tokens, group_tokens, self.splits, self.num_sequences(batch.shape)
            )
        return tokens if name == "z_loss" or self.repeats == 1 else tokens / self.repeats

    def attach(self, carrier: Tensor, loss: Tensor) -> Tensor:
        return MoEAuxLossAutoScaler.apply(carrier, loss)

    def set_scale(self, scale: float | Tensor) -> None:
        # Megatron keeps the first tensor that it is given, and later copies a [1] tensor into it.
        own = torch.as_tensor(scale, dtype=torch.float32, device=self.scale.device).reshape(1).clone()
        held = MoEAuxLossAutoScaler.main_loss_backward_scale
        if held is not None and (held.shape, held.dtype, held.device) == (own.shape, own.dtype, own.device):
            held.data.copy_(own)  # which is where a CUDA graph reads it
        else:
            MoEAuxLossAutoScaler.main_loss_backward_scale = own

    def log_first_pass(self, losses: dict[str, Tensor]) -> None:
        # As stock, whose log is divided by the number of trained micro-batches.
        if not is_recompute() and backward_may_follow():
            for name, loss in losses.items():
                self.log(name, loss.detach())
                if name not in _LOGGED_AS:  # a gate's own: Megatron's training loop reports only the names it knows
                    self.log("aux_loss", loss.detach())

    def log_zeros(self, gate_loss_names: tuple[str, ...]) -> None:
        """Make the log's entries, as a router with these losses of its own would. This balancer serves no router."""
        names = list(balance_coefficients(self.config))
        self.layer_number = 1
        names += gate_loss_names if "aux_loss" in names else ()
        for name in names + ["z_loss"] * bool(self.config.moe_z_loss_coeff):
            self.log(name, torch.zeros((), device=torch.cuda.current_device()))

    def log(self, name: str, loss: Tensor) -> None:
        groups = LossGroups(summed=self.sequence_group)
        factor = 1 / self.repeats
        if name == "global_aux_loss":
            groups = LossGroups(summed=self.batch_group, has_replicas=True)
        elif name == "z_loss":
            groups = LossGroups(averaged=self.batch_group)
            factor *= self.splits
        num_layers = self.config.num_layers + (self.config.mtp_num_layers or 0)
        value = loss if factor == 1 else loss * factor
        log_loss(_LOGGED_AS.get(name, name), value, self.layer_number, num_layers, groups)
