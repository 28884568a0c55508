"""The dispatcher that gives every rank all tokens. It sends no less than the all-to-all, in a simpler pattern."""

import torch
from torch import Tensor

from moekit.distributed.collectives import AllGather
from moekit.distributed.traffic import ByteCounter
from moekit.kernels.permute.permutation import permute, unpermute
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher, DispatchHandle
from moekit.token_dispatcher.counts import Counts


class AllGatherDispatcher(AllToAllDispatcher):
    """A rank with fewer tokens than the others fills up with rows of zeros, which name no expert.

    Only `unpermute` makes such rows. So the handle's two maps, and the two ops, have swapped roles.
    Once it has found nodes with relays, it is the two-level all-to-all.
    """

    sends_to_every_rank = True

    def own_counts(self, tokens: Tensor, routing: Routing) -> tuple[Tensor, ...]:
        counts = super().own_counts(tokens, routing)
        return counts if self.relays else (torch.full_like(counts[0], len(tokens)), counts[1])

    def plan(self, tokens: Tensor, routing: Routing, counts: Counts | None, sent: ByteCounter) -> DispatchHandle:
        if self.relays:
            return super().plan(tokens, routing, counts, sent)
        assert self.group is not None
        token_counts = self.read(tokens, routing, counts, sent)
        rows = torch.arange(int(token_counts.rows.max()), dtype=torch.int32, device=tokens.device)
        token_to_row = rows[: len(tokens)]
        row_to_token = rows.masked_fill(rows >= len(tokens), -1)[:, None]
        return DispatchHandle(token_counts, AllGather(self.group, sent), token_to_row, row_to_token)

    def gather_rows(self, per_token: Tensor, handle: DispatchHandle) -> Tensor:
        gather = permute if self.relays else unpermute
        return gather(per_token, handle.row_to_token, handle.slot_to_row, self.backend)

    def sum_by_token(self, rows: Tensor, handle: DispatchHandle) -> Tensor:
        # A slice would save nothing for backward, and a checkpoint's recompute would then stop before the collective.
        add_up = unpermute if self.relays else permute
        return add_up(rows, handle.row_to_token, handle.slot_to_row, self.backend)
