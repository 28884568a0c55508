"""What a router has seen. The totals stay on the device until somebody asks for them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from moekit import torch_internals
from moekit.kernels import eager
from moekit.kernels.permute.permutation import count_slots
from moekit.kernels.route.routing import CALLS_WITH_LOSSES, ROUTES_ASKED_FOR, add_to_totals
from moekit.router.options import Batch
from moekit.router.recompute import backward_may_follow, is_recompute

KEPT_ROUTER_TOTALS = "moekit_totals"  # the attribute with the `RunningStats` of another's router in moekit's layer


@dataclass(frozen=True, kw_only=True)
class LayerStats:
    """One MoE layer's routing of this rank's tokens, or of a group's, since the last `collect_stats`."""

    name: str  # the layer's name in the model
    tokens_per_expert: Tensor  # [E] int64, on the CPU, summed over calls
    dropped: int  # routes that real tokens asked for and did not get
    aux_loss: float | None  # the mean over calls in training mode, with no coefficient; None without any
    z_loss: float | None  # likewise
    gate_losses: dict[str, float] = field(default_factory=dict)  # likewise, those of a noisy or GShard gate, by name

    # A load is a number of routes, as a multiple of the mean. These four are None if there were no routes.
    max_expert_load: float | None = None
    max_rank_load: float | None = None
    dead_experts: int | None = None  # how many have a load under 0.05
    dropped_share: float | None = None  # of the routes that were asked for
    bytes_sent: int | None = None  # to other ranks, backward and recompute included. None without moekit's dispatcher


class RunningStats:
    """Totals that change in place, so that a compiled layer or a replayed CUDA graph goes on counting."""

    def __init__(self, num_experts: int, gate_loss_names: tuple[str, ...] = ()) -> None:
        self.num_experts = num_experts
        self.gate_loss_names = gate_loss_names
        with torch.inference_mode(False):  # they change in any mode
            self.counts = torch.zeros(num_experts + 2, dtype=torch.int64, device="cpu")  # of the calls in training mode
            self.eval_counts = torch.zeros_like(self.counts)
            self._popped_counts = torch.zeros_like(self.counts)  # all that has been taken out of `counts`, on the CPU
            self.losses = torch.zeros(2 + len(gate_loss_names), dtype=torch.float64, device="cpu")

    def move_to(self, device: torch.device) -> None:
        self.counts = self.counts.to(device)
        self.eval_counts = self.eval_counts.to(device)
        self.losses = self.losses.to(device)

    def add(self, ids: Tensor, batch: Batch, losses: list[Tensor], load: Tensor | None) -> None:
        """Count the routes `ids` [T, k]. A call that trains is also added to `load` [E], for the expert bias."""
        counts = batch.top_k.counts if ids is batch.top_k.ids else count_slots(ids, self.num_experts)
        if load is not None and not (batch.training and backward_may_follow()):
            load = None
        totals = self.counts if batch.training else self.eval_counts
        k = batch.rule.k
        if not eager.is_plain(batch.logits):
            self._add_traced(totals, load, counts, batch, losses)
        elif torch_internals.current_graph_task_id() == -1:  # no recompute
            add_to_totals(totals, self.losses, load, counts, batch.num_tokens, k, losses, batch.options.backend)

    def _add_traced(
        self, totals: Tensor, load: Tensor | None, counts: Tensor, batch: Batch, losses: list[Tensor]
    ) -> None:
        num_tokens = batch.num_tokens
        if not isinstance(num_tokens, Tensor):
            num_tokens = counts.new_full((), num_tokens)
        loads = [] if load is None else [load]
        if eager.is_transformed():
            with eager.outside_transforms(counts, num_tokens, *losses) as (counts, num_tokens, *losses):
                _add_unless_recomputing(totals, self.losses, loads, counts, num_tokens, batch.rule.k, losses, False)
            return
        # A graph cannot see a checkpoint around it, nor an exported one the grad mode. Then the op asks as it runs.
        asks_later = torch.compiler.is_exporting() or (torch.compiler.is_compiling() and not torch.is_grad_enabled())
        _add_op(totals, self.losses, loads, counts, num_tokens, batch.rule.k, losses, asks_later)

    def drop(self, counts: Tensor, training: bool) -> None:
        """Take back `counts` [E] of the routes that were added, because a dispatcher has dropped them."""
        (self.counts if training else self.eval_counts)[: self.num_experts].sub_(counts)

    def training_counts(self) -> Tensor:
        """`counts` as they would be without any `pop`, on the CPU. The monitor takes differences of these."""
        return self._popped_counts + self.counts.cpu()

    def pop(self, name: str) -> LayerStats:
        in_training = self.counts.cpu()
        self._popped_counts += in_training
        counts = in_training + self.eval_counts.cpu()
        totals = counts.tolist()
        calls = totals[CALLS_WITH_LOSSES]
        means = [total / calls for total in self.losses.tolist()] if calls else []
        aux_loss, z_loss = means[:2] or (None, None)
        self.counts.zero_()
        self.eval_counts.zero_()
        self.losses.zero_()
        return LayerStats(
            name=name,
            tokens_per_expert=counts[: self.num_experts],
            dropped=totals[ROUTES_ASKED_FOR] - sum(totals[: self.num_experts]),
            aux_loss=aux_loss,
            z_loss=z_loss,
            gate_losses=dict(zip(self.gate_loss_names, means[2:], strict=False)),
        )


def routes_in_maps(probs: Tensor, chosen: Tensor, padding: Tensor | None, is_filled: bool) -> tuple[Tensor, Tensor]:
    """The routes [E] and the number of real tokens in what a router of Megatron's returns.

    `chosen` is a map [T, E], or ids [T, k]. If it `is_filled` up to the capacity, the filling has no weight.
    """
    real = torch.ones_like(chosen[:, :1], dtype=torch.bool) if padding is None else ~padding.reshape(-1, 1)
    if chosen.shape != probs.shape:
        return count_slots(chosen.long().masked_fill(~real, -1), probs.shape[1]), real.sum()
    routes = chosen.bool() & real
    return (routes & (probs != 0) if is_filled else routes).sum(0), real.sum()


def _add_unless_recomputing(
    count_totals: Tensor,
    loss_totals: Tensor,
    loads: list[Tensor],
    counts: Tensor,
    num_tokens: Tensor,
    k: int,
    losses: list[Tensor],
    loads_only_before_backward: bool,
) -> None:
    if loads_only_before_backward and not backward_may_follow():
        loads = []
    if not is_recompute():
        add_to_totals(count_totals, loss_totals, loads[0] if loads else None, counts, num_tokens, k, losses)


# An op, so that the question is asked at each run and not once, when a graph is traced.
_add_op = torch.library.custom_op(
    "moekit::add_to_stats",
    _add_unless_recomputing,
    mutates_args=("count_totals", "loss_totals", "loads"),
)
