"""Adding one call to a router's running totals, in torch."""

import torch
from torch import Tensor

ROUTES_ASKED_FOR = -2  # places in `count_totals`, after a count per expert
CALLS_WITH_LOSSES = -1


def add_to_totals(
    count_totals: Tensor,  # [E + 2] int64
    loss_totals: Tensor,  # [number of losses] fp64
    load: Tensor | None,  # [E] int64, a second total of `counts`
    counts: Tensor,  # [E] int64
    num_tokens: int | Tensor,
    k: int,
    losses: list[Tensor],  # a scalar for each of `loss_totals`, or none
) -> None:
    count_totals[:ROUTES_ASKED_FOR].add_(counts)
    count_totals[ROUTES_ASKED_FOR].add_(num_tokens, alpha=k)
    if load is not None:
        load.add_(counts)
    if losses:
        count_totals[CALLS_WITH_LOSSES].add_(num_tokens > 0)
        loss_totals.add_(torch.stack(losses))
