"""Which rank holds which expert. Dispatch, initialisation, conversion and checkpoints all ask here.

With 8 experts, `ep_size=4` and `tp_size=2`, each expert is cut into two slices of its width:

    expert   0 1   2 3   4 5   6 7
    owner     0     1     2     3      its expert-parallel rank
    ranks    0 1   2 3   4 5   6 7     in the group that spans both dimensions, one for each slice
"""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class ExpertPlacement:
    """As seen from one rank. In every tensor of ids or ranks, -1 means none."""

    num_experts: int
    ep_rank: int = 0
    ep_size: int = 1
    tp_rank: int = 0  # of expert tensor parallelism
    tp_size: int = 1
    # These follow from the above. They are fields because each call of a layer reads them many times.
    experts_per_rank: int = field(init=False, repr=False)
    local_experts: range = field(init=False, repr=False)  # the global id of each expert here
    num_ranks: int = field(init=False, repr=False)
    rank: int = field(init=False, repr=False)  # among those

    def __post_init__(self) -> None:
        count = self.num_experts // self.ep_size
        vars(self).update(
            experts_per_rank=count,
            local_experts=range(self.ep_rank * count, (self.ep_rank + 1) * count),
            num_ranks=self.ep_size * self.tp_size,
            rank=self.ep_rank * self.tp_size + self.tp_rank,
        )

    @classmethod
    def over(cls, num_experts: int, ep_group: ProcessGroup | None, tp_group: ProcessGroup | None = None) -> Self:
        """A group of None is a rank that is alone."""
        return cls(num_experts, *_rank_and_size(ep_group), *_rank_and_size(tp_group))

    def expert_to_owner(self, expert_ids: Tensor) -> Tensor:
        return expert_ids.div(self.experts_per_rank, rounding_mode="floor")

    def expert_to_local(self, expert_ids: Tensor) -> Tensor:
        """Numbered within this rank, with -1 for an expert elsewhere."""
        local = expert_ids - self.local_experts.start
        return local.masked_fill_(local >= self.experts_per_rank, -1).clamp_(min=-1)

    def owner_to_ranks(self, owners: Tensor) -> Tensor:
        """[T, n] -> [T, n · tp_size]."""
        if self.tp_size == 1:
            return owners
        slices = torch.arange(self.tp_size, device=owners.device)
        return (owners[:, :, None] * self.tp_size + slices).clamp(min=-1).flatten(1)

    def for_each_rank(self, for_each_owner: Tensor) -> Tensor:
        """[..., ep_size] -> [..., num_ranks]: every rank gets its owner's value."""
        return for_each_owner if self.tp_size == 1 else for_each_owner.repeat_interleave(self.tp_size, dim=-1)


def _rank_and_size(group: ProcessGroup | None) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())
