"""Balancing without a loss (arXiv 2408.15664): a bias that sways the choice of experts, and not their weights."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class BiasRule:
    """After each step, raise the bias of each expert that had less than the mean load, and lower the others'."""

    group: dist.ProcessGroup | None = None  # the ranks whose loads count. None for all

    def update(self, bias: Tensor, load: Tensor, rate: float, group: dist.ProcessGroup | None = None) -> None:
        """`bias` and this rank's `load` are [E]. The load starts anew. `group` outranks the rule's own."""
        if dist.is_initialized():
            dist.all_reduce(load, group=group or self.group)
        bias.add_((load.sum() - load * len(load)).sign(), alpha=rate)
        load.zero_()
