"""The dispatcher that gives every rank all tokens. It sends no less than the all-to-all, in a simpler pattern."""

import torch
from torch import Tensor

from moekit.kernels.permutation_ops import permute, unpermute
from moekit.router.router import Routing
from moekit.token_dispatcher.base import Parcel
from moekit.token_dispatcher.collectives import Gather
from moekit.token_dispatcher.remote import Handle, RemoteDispatcher


class AllGatherDispatcher(RemoteDispatcher):
    """A rank with fewer tokens than the others fills up with rows of zeros, which name no expert."""

    def pack(self, tokens: Tensor, routing: Routing, experts_train: bool, most_rows: int | None = None) -> Parcel:
        assert self.group is not None
        count = routing.expert_ids.new_full((self.size,), len(tokens))
        census, outgoing = self._announce(count, tokens, routing, experts_train, most_rows)
        places = torch.arange(int(census.rows.max()), dtype=torch.int32, device=tokens.device)
        maps = places[: len(tokens)], places.masked_fill(places >= len(tokens), -1)[:, None]
        rows, routes = (unpermute(each, *maps, self.backend) for each in outgoing)
        return Parcel(rows, routes, self._handle(census, Gather(self.group), *maps))

    def unpack(self, rows: Tensor, handle: Handle) -> Tensor:
        # A slice would save nothing for backward, and a checkpoint's recompute would then stop before the collective.
        return permute(rows, handle.row_to_token, handle.slot_to_row, self.backend)
