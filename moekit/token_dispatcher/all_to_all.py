"""The expert-parallel dispatcher: a token crosses the network once per destination rank.

The receiver runs all of its experts that the token chose, sums their weighted outputs and returns one row.
"""

import torch
from torch import Tensor

from moekit.kernels.permutation import Permutation
from moekit.kernels.permutation_ops import permute, sort_slots, unpermute
from moekit.router.router import Routing
from moekit.token_dispatcher.base import Parcel
from moekit.token_dispatcher.passes import order_by_pass, plan_passes
from moekit.token_dispatcher.remote import Handle, RemoteDispatcher


class AllToAllDispatcher(RemoteDispatcher):
    def pack(self, tokens: Tensor, routing: Routing, experts_train: bool, most_rows: int | None = None) -> Parcel:
        permutation = Permutation(*sort_slots(self._destinations(routing.expert_ids), self.size, self.backend))
        census, outgoing = self._announce(permutation.group_sizes(), tokens, routing, experts_train, most_rows)
        permutation = permutation._replace(row_to_slot=permutation.row_to_slot[: census.rows[self.rank].sum()])

        *earlier, last = plan_passes(census, self.group, self.rank, most_rows)
        if earlier:
            permutation = order_by_pass(permutation, census, self.rank, len(earlier) + 1)
        maps = permutation.row_to_token(), permutation.slot_to_row
        rows, routes = (permute(each, *maps, self.backend) for each in outgoing)
        return Parcel(rows, routes, self._handle(census, last, *maps)._replace(earlier_passes=tuple(earlier)))

    def unpack(self, rows: Tensor, handle: Handle) -> Tensor:
        return unpermute(rows, handle.row_to_token, handle.slot_to_row, self.backend)

    def _destinations(self, ids: Tensor) -> Tensor:
        """Each token's ranks without repeats, padded with -1. With two experts a rank: [[4, 0, 5]] -> [[2, 0, -1]]."""
        ordered = (ids // self.experts_per_rank).sort(dim=1, descending=True).values  # -1 stays -1
        ordered[:, 1:].masked_fill_(ordered[:, 1:] == ordered[:, :-1], -1)
        owners = ordered.sort(dim=1, descending=True).values[:, : self.size // self.slices]
        if self.slices == 1:
            return owners
        return (
            (owners[:, :, None] * self.slices + torch.arange(self.slices, device=ids.device)).clamp(min=-1).flatten(1)
        )
