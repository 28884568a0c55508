"""What a router has seen. The totals stay on the device until somebody asks for them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from moekit.kernels import eager


@dataclass(frozen=True, kw_only=True)
class LayerStats:
    """One MoE layer's routing of this rank's tokens, since the last `collect_stats`."""

    name: str  # the layer's name in the model
    tokens_per_expert: Tensor  # [E] int64, on the CPU, summed over calls
    dropped: int  # routes that real tokens asked for and did not get
    aux_loss: float | None  # the mean over calls in training mode, with no coefficient; None without any
    z_loss: float | None  # likewise
    gate_losses: dict[str, float] = field(default_factory=dict)  # likewise, those of a noisy or GShard gate, by name


class RunningStats:
    """Totals that change in place, so that a compiled layer or a replayed CUDA graph goes on counting."""

    def __init__(self, num_experts: int, gate_loss_names: tuple[str, ...] = ()) -> None:
        self.gate_loss_names = gate_loss_names
        # A count per expert, then the routes asked for, then the calls that had losses.
        self.counts = torch.zeros(num_experts + 2, dtype=torch.int64, device="cpu")
        self.losses = torch.zeros(2 + len(gate_loss_names), dtype=torch.float64, device="cpu")

    def move_to(self, device: torch.device) -> None:
        self.counts, self.losses = self.counts.to(device), self.losses.to(device)

    def add(self, counts: Tensor, num_tokens: Tensor, k: int, losses: list[Tensor], load: Tensor | None) -> None:
        """`counts` are also added to `load`, if given."""
        eager.call(
            _add_op,
            _add_unless_recomputing,
            self.counts,
            self.losses,
            [] if load is None else [load],
            counts,
            num_tokens,
            k,
            losses,
        )

    def pop(self, name: str) -> LayerStats:
        counts, (asked, calls) = self.counts[:-2].to("cpu", copy=True), self.counts[-2:].tolist()
        aux_loss, z_loss, *others = (self.losses / calls).tolist() if calls else (None, None)
        self.counts.zero_()
        self.losses.zero_()
        dropped = asked - int(counts.sum())
        by_name: dict = dict(zip(self.gate_loss_names, others, strict=False))
        return LayerStats(
            name=name, tokens_per_expert=counts, dropped=dropped, aux_loss=aux_loss, z_loss=z_loss, gate_losses=by_name
        )


def _add_unless_recomputing(
    count_totals: Tensor,
    loss_totals: Tensor,
    loads: list[Tensor],
    counts: Tensor,
    num_tokens: Tensor,
    k: int,
    losses: list[Tensor],
) -> None:
    if is_recompute():
        return
    for total in (count_totals[:-2], *loads):
        total.add_(counts)
    count_totals[-2].add_(num_tokens, alpha=k)
    if losses:
        count_totals[-1].add_(num_tokens > 0)
        loss_totals.add_(torch.stack(losses))


# An op, so that the question is asked at each run and not once, when a graph is traced.
_add_op = torch.library.custom_op(
    "moekit::add_to_stats", _add_unless_recomputing, mutates_args=("count_totals", "loss_totals", "loads")
)


def is_recompute() -> bool:
    """Whether this forward pass repeats an earlier one. Checkpointing, of any kind, does that in backward."""
    return torch._C._current_graph_task_id() != -1


def backward_may_follow() -> bool:
    """False under a user's `no_grad`, but True in a reentrant checkpoint's first pass, which has no graph either."""
    if torch.compiler.is_compiling():  # where the two cannot be told apart
        return True
    inside_autograd_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return torch.is_grad_enabled() or inside_autograd_function
