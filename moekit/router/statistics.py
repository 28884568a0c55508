"""What a router has seen. The totals stay on the device until somebody asks for them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class LayerStats:
    """One MoE layer's routing of this rank's tokens, since the last `collect_stats`."""

    name: str  # the layer's name in the model
    tokens_per_expert: Tensor  # [E] int64, on the CPU, summed over calls
    dropped: int  # routes that real tokens asked for and did not get
    aux_loss: float | None  # the mean over calls in training mode, with no coefficient; None without any
    z_loss: float | None  # likewise


class RunningStats:
    """Not buffers, which `.bfloat16()` would round and DDP would overwrite with rank 0's."""

    def __init__(self, num_experts: int) -> None:
        self.num_experts = num_experts
        self.totals: dict[str, Tensor] = {}

    def add(self, **values: Tensor) -> None:
        for name, value in values.items():
            total = self.totals.get(name)
            self.totals[name] = value.detach() if total is None else total.to(value.device) + value.detach()

    def pop(self, name: str) -> LayerStats:
        totals, self.totals = self.totals, {}
        counts = totals["counts"].cpu() if totals else torch.zeros(self.num_experts, dtype=torch.int64)
        calls = int(totals.get("calls_with_losses", 0))
        return LayerStats(
            name=name,
            tokens_per_expert=counts,
            dropped=int(totals.get("routes_asked", 0)) - int(counts.sum()),
            aux_loss=float(totals["aux_loss"]) / calls if calls else None,
            z_loss=float(totals["z_loss"]) / calls if calls else None,
        )


def is_recompute() -> bool:
    """Whether this forward pass repeats an earlier one. Checkpointing, of any kind, does that in backward."""
    return torch._C._current_graph_task_id() != -1


def backward_may_follow() -> bool:
    """False under a user's `no_grad`, but True in a reentrant checkpoint's first pass, which has no graph either."""
    inside_autograd_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return torch.is_grad_enabled() or inside_autograd_function
