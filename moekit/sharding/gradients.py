"""What is left to do after backward, for the gradients to be those of one process.

FSDP averages over its ranks, so each rank's part of the loss is multiplied by their number. That is right for the
dense weights. Experts average over fewer ranks, or more, and are rescaled here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.sharding.layout import Layout
from moekit.sharding.parameters import local


@dataclass
class Gradients:
    parameters: list[nn.Parameter]
    experts: list[nn.Parameter]  # among those
    tied: nn.Parameter | None  # the weight that the first and the last stage each have a copy of
    layout: Layout

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around backward. What earlier calls have left in the gradients comes out as it went in."""
        layout = self.layout
        tied = self.tied if self.tied is not None and self.tied.requires_grad else None
        factor = layout.expert_data.size() / layout.data.size()
        experts = self.experts if factor != 1 else []
        _scale(experts, 1 / factor)
        if tied is not None and layout.is_last:
            tied.grad = None  # the first stage has the same, and the sum brings it back
        try:
            yield
        finally:
            _scale(experts, factor)
        if tied is not None:
            self._sum_over_copies(tied)

    @torch.no_grad()
    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        """torch's own function fails on parameters from several meshes, and knows nothing of stages."""
        if not (max_norm >= 0 and norm_type > 0):
            raise ValueError(f"max_norm={max_norm} may not be negative, and norm_type={norm_type} must be positive.")
        counted = [local(each.grad) for each in self.parameters if each.grad is not None and self._counts_here(each)]
        norms = [torch.zeros((), dtype=torch.float64, device=self.layout.device)]
        for gradient in filter(Tensor.numel, counted):
            wide = torch.promote_types(gradient.dtype, torch.float32)
            norms.append(torch.linalg.vector_norm(gradient, norm_type, dtype=wide))
        by_rank = norms[0].new_empty(dist.get_world_size())
        dist.all_gather_into_tensor(by_rank, torch.linalg.vector_norm(torch.stack(norms), norm_type)[None])
        total = torch.linalg.vector_norm(by_rank, norm_type).float()
        _scale(self.parameters, (max_norm / (total + 1e-6)).clamp(max=1))
        return total

    def _counts_here(self, parameter: Any) -> bool:
        """Of the ranks that hold the same numbers, only the first."""
        places = zip(parameter.placements, parameter.device_mesh.get_coordinate(), strict=True)
        is_copy = any(placement.is_replicate() and index for placement, index in places)
        return not is_copy and not (parameter is self.tied and self.layout.is_last)

    @torch.no_grad()
    def _sum_over_copies(self, tied: nn.Parameter) -> None:
        """Both ends have the same share of it, and a + b is b + a to the bit, so the copies stay equal."""
        if tied.grad is None:
            tied.grad = torch.zeros_like(tied)
        mine = local(tied.grad)
        layout = self.layout
        theirs = torch.empty_like(mine)
        peer: dict[str, Any] = {"group": layout.pp.get_group(), "group_peer": layout.stages - 1 - layout.stage}
        swap = [dist.P2POp(dist.isend, mine, **peer), dist.P2POp(dist.irecv, theirs, **peer)]
        for work in dist.batch_isend_irecv(swap):
            work.wait()
        mine += theirs


@torch.no_grad()
def _scale(parameters: list[nn.Parameter], factor: Tensor | float) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            local(parameter.grad).mul_(factor)
