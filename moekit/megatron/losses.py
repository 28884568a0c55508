"""The router's losses under Megatron: scaled by its schedules, and shown in its log."""

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit import torch_internals
from moekit.config import balance_coefficients
from moekit.megatron import compat
from moekit.router import losses
from moekit.router.options import Batch, Count
from moekit.router.recompute import backward_may_follow

_LOGGED_AS = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
    "z_loss": "z_loss",
}


class Balancer(losses.Balancer):
    """With Megatron's token order [s, b], loss scale and log."""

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
        tokens: Tensor | float = 1
        if batch.options.per_token_loss:
            sequences = self.num_sequences(batch.shape)
            is_padded = batch.padding is not None
            tokens = compat.per_token_factor(name, batch.num_tokens, group_tokens, self.splits, sequences, is_padded)
        return tokens if name == "z_loss" or self.repeats == 1 else tokens / self.repeats

    def attach(self, carrier: Tensor, loss: Tensor) -> Tensor:
        return MoEAuxLossAutoScaler.apply(carrier, loss)

    def set_scale(self, scale: float | Tensor) -> None:
        # Megatron keeps the first tensor that it is given, and later copies a [1] tensor into it.
        own = torch.as_tensor(scale, dtype=torch.float32, device=self.step_counts.device).reshape(1).clone()
        held = MoEAuxLossAutoScaler.main_loss_backward_scale
        if held is not None and (held.shape, held.dtype, held.device) == (own.shape, own.dtype, own.device):
            held.data.copy_(own)  # which is where a CUDA graph reads it
        else:
            MoEAuxLossAutoScaler.main_loss_backward_scale = own

    def log_first_pass(self, losses: dict[str, Tensor]) -> None:
        """Neither a recompute nor a pass without backward: Megatron divides its log by the trained micro-batches."""
        if torch_internals.current_graph_task_id() == -1 and (torch.is_grad_enabled() or backward_may_follow()):
            for name, loss in losses.items():
                self.log(name, loss)
                if name not in _LOGGED_AS:  # a gate's own: Megatron's training loop reports only the names it knows
                    self.log("aux_loss", loss)

    def log_zeros(self, gate_loss_names: tuple[str, ...]) -> None:
        """For a pipeline stage without routers: make the log's entries that a router with these losses would."""
        names = list(balance_coefficients(self.config))
        self.layer_number = 1
        names += gate_loss_names if "aux_loss" in names else ()
        names += ["z_loss"] if self.config.moe_z_loss_coeff else []
        for name in names:
            self.log(name, torch.zeros((), device=torch.cuda.current_device()))

    def log(self, name: str, loss: Tensor) -> None:
        """Add to the per-layer sums that Megatron's loop reports, and say over which ranks to reduce them."""
        is_global = name == "global_aux_loss"  # whose group takes in the data-parallel ranks
        summed_over = self.batch_group if is_global else self.sequence_group
        averaged_over = None
        factor = 1 / self.repeats
        if name == "z_loss":
            summed_over = None
            averaged_over = self.batch_group if compat.Z_LOSS_IS_AVERAGED else None
            factor *= self.splits
        value = loss if factor == 1 else loss.detach() * factor  # the log detaches it otherwise
        num_layers = self.config.num_layers + (self.config.mtp_num_layers or 0)
        entry = (_LOGGED_AS.get(name, name), value, self.layer_number, num_layers)
        if compat.moe_logging is not None:
            tracker = compat.moe_logging.get_moe_metrics_tracker()
            tracker.record(*entry, reduce_group=summed_over, avg_group=averaged_over, needs_dp_avg=not is_global)
        else:
            moe_utils.save_to_aux_losses_tracker(*entry, summed_over, None, is_global)
