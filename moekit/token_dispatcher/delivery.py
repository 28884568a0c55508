"""What a dispatcher hands to the experts."""

from typing import Any, NamedTuple

from torch import Tensor


class Delivery(NamedTuple):
    """The work for this rank's experts. Dispatchers keep nothing themselves, so calls may interleave."""

    rows: Tensor  # [R, H]
    expert_ids: Tensor  # [R, k], numbered within this rank; -1 for padding and for experts elsewhere
    weights: Tensor  # [R, k]
    num_routes: int | None  # how many ids are not -1, if the host knows
    handle: Any  # immutable; `combine` needs it to send the results back
