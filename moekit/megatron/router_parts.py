"""The `RouterParts` that Megatron's router replaces: its losses, its statistics, and the observer for metrics."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from moekit import torch_internals
from moekit.config import balance_coefficients
from moekit.megatron import compat
from moekit.router import losses
from moekit.router.options import Batch, Count
from moekit.router.recompute import backward_may_follow
from moekit.router.router import Routing
from moekit.router.statistics import RunningStats

if compat.HAS_TENSOR_METRICS:
    from megatron.core.tensor_observation import is_observing_tensor, observe_tensor
    from megatron.core.transformer.moe.router_diagnostics import build_router_diagnostics

_LOGGED_AS = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
    "z_loss": "z_loss",
}


class Balancer(losses.Balancer):
    """With Megatron's token order [s, b], the loss scale that its schedules set, and its log."""

    config: TransformerConfig
    layer_number: int | None = None  # in the log
    repeats = 1  # how often one micro-batch goes through the layer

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


class StatsUnderSchedule(RunningStats):
    """With full recompute, the overlap schedule repeats a pass outside backward. Only the repeat has a graph."""

    def __init__(self, config: TransformerConfig, gate_loss_names: tuple[str, ...]) -> None:
        super().__init__(config.num_moe_experts, gate_loss_names)
        self.config = config

    def add(self, ids: Tensor, batch: Batch, losses: list[Tensor], load: Tensor | None) -> None:
        if self._counts_this_pass(batch.training):
            super().add(ids, batch, losses, load)

    def drop(self, counts: Tensor, training: bool) -> None:
        if self._counts_this_pass(training):
            super().drop(counts, training)

    def _counts_this_pass(self, training: bool) -> bool:
        repeats = self.config.overlap_moe_expert_parallel_comm and self.config.recompute_granularity == "full"
        return not (repeats and training) or backward_may_follow()


def show_tensor_metrics(router: Any, gate_logits: Tensor, routing: Routing, batch: Batch) -> None:
    """What stock's router shows to Megatron's `--tensor-metrics`."""
    if not _is_observed():
        return
    if is_observing_tensor("router_logits") or is_observing_tensor("router_scores"):
        _show_logits(router, gate_logits.detach(), batch)
    if batch.training and is_observing_tensor("router_diagnostics"):
        _show_diagnostics(router, routing, batch)


@torch.compiler.assume_constant_result
def _is_observed() -> bool:
    return any(map(is_observing_tensor, ("router_logits", "router_scores", "router_diagnostics")))


def _show_logits(router: Any, logits: Tensor, batch: Batch) -> None:
    """As [s, b, E], or with padding as [real tokens, E]."""
    logits = logits.unflatten(0, batch.shape) if batch.padding is None else logits[~batch.padding]
    dims = {
        "tp_shard_dim": 0 if router.config.sequence_parallel else None,
        "sequence_dim": 0,
        "batch_dim": 1 if batch.padding is None else 0,
    }
    observe_tensor(router, "router_logits", "router_logits", logits, **dims)
    if is_observing_tensor("router_scores"):
        scores = moe_utils.compute_normalized_router_scores(logits, router.config.moe_router_score_function)
        observe_tensor(router, "router_scores", "router_scores", scores, **dims)


@torch.no_grad()
def _show_diagnostics(router: Any, routing: Routing, batch: Batch) -> None:
    config = router.config
    if config.context_parallel_size > 1 or (config.sequence_parallel and config.tensor_model_parallel_size > 1):
        raise NotImplementedError(
            "Router diagnostics need whole sequences, as on stock, but tensor or context parallelism splits them."
        )
    free_map, scores = moe_utils.compute_routing_scores_for_aux_loss(
        batch.logits, batch.rule.k, config.moe_router_score_function, padding_mask=batch.padding
    )
    _, routing_map = router.as_maps(routing, scores.dtype)
    length = batch.shape[0]
    bias = router.expert_bias if router.qb_beta is None else -router.qb_beta
    diagnostics = build_router_diagnostics(
        scores, free_map, routing_map, bias, length, batch.shape[1:].numel(), batch.padding
    )
    observe_tensor(router, "router_diagnostics", "router_diagnostics", diagnostics, batch_dim=0)
