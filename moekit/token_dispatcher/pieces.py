"""Replicas under `moe_ep_invariant_combine`: a route that moves takes a leaf out of its owner's subtree.

So its token is cut into pieces that are subtrees again: each route that moves, and the largest subtrees that have none.
With eight experts, if the route to expert 2 moves:

    the token's experts   0 1 2 4 7
    its pieces            0 1 | 2 | 4 7

Each piece travels as a token of its own, and their sums are added in the tree. A token with no such route is one piece.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.distributed.traffic import ByteCounter
from moekit.kernels import eager
from moekit.kernels.dtypes import working_dtype
from moekit.kernels.permute.permutation import permute, sort_slots
from moekit.kernels.permute.tree import count_leaves
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher, DispatchHandle
from moekit.token_dispatcher.base import PendingDispatch
from moekit.token_dispatcher.counts import Counts, TokenCounts
from moekit.token_dispatcher.tree import Tree


class PiecesHandle(NamedTuple):
    counts: TokenCounts
    tree: Tree  # from the tokens to their pieces, and on from there
    of_pieces: DispatchHandle
    addresses: Tensor  # [pieces, k]


class PiecewiseDispatcher(AllToAllDispatcher):
    """Its placement is one `with_replica_slots`, and the ids of its routing are those that `name_routes` gives."""

    def name_routes(self, addresses: Tensor, expert_ids: Tensor) -> Tensor:
        """One number for each route, which says both where it goes and where it is in the tree."""
        return torch.where(addresses < 0, -1, addresses * self.placement.experts_per_rank + expert_ids)

    def own_counts(self, tokens: Tensor, routing: Routing) -> tuple[Tensor, ...]:
        addresses, _ = self._cut(routing.expert_ids)
        return super().own_counts(tokens, Routing(addresses, routing.weights))

    @eager.uncompiled
    def plan(self, tokens: Tensor, routing: Routing, counts: Counts | None, sent: ByteCounter) -> Any:
        """The host waits for the number of pieces."""
        addresses, first_experts = self._cut(routing.expert_ids)
        pieces = sort_slots(first_experts, self.placement.experts_per_rank, self.backend)
        count = int(pieces.group_ends[-1])
        addresses = addresses[pieces.row_to_slot[:count]]
        handle = super().plan(tokens, Routing(addresses, routing.weights), counts, sent)
        assert handle.tree is not None
        unrounded = handle.tree._replace(dtype=working_dtype(tokens.dtype))
        maps = pieces.row_to_token(count), pieces.slot_to_row, pieces.group_ends
        return PiecesHandle(handle.counts, Tree(unrounded, self.backend, *maps, tokens.dtype), handle, addresses)

    def dispatch(self, tokens: Tensor, routing: Routing, handle: Any) -> PendingDispatch:
        maps = handle.tree.row_to_token, handle.tree.slot_to_row, self.backend
        of_pieces = Routing(handle.addresses, permute(routing.weights, *maps))
        return super().dispatch(permute(tokens, *maps), of_pieces, handle.of_pieces)

    def _cut(self, routes: Tensor) -> tuple[Tensor, Tensor]:
        """The addresses [T·k, k] of the piece that starts at each slot, and that slot's expert [T, k]. -1 for none."""
        num_experts = self.placement.experts_per_rank  # a rank has a slot for each
        num_leaves = count_leaves(num_experts)
        used = routes >= 0
        addresses = routes // num_experts
        experts = routes % num_experts
        moves = used & (addresses % num_experts >= num_experts // self.placement.ep_size)

        leaves = experts // (num_experts // num_leaves)
        apart = leaves[:, :, None] ^ leaves[:, None, :]  # its highest bit is the level at which two slots meet
        nearest_move = apart.masked_fill(~moves[:, None, :], num_leaves).amin(2, keepdim=True)
        meet_below_it = apart < torch.minimum(nearest_move, apart ^ nearest_move)
        itself = torch.eye(routes.shape[1], dtype=torch.bool, device=routes.device)
        together = (meet_below_it | itself) & used[:, None, :]
        starts = used & ~together.tril(-1).any(2)
        by_piece = addresses[:, None, :].masked_fill(~(together & starts[:, :, None]), -1)
        return by_piece.flatten(0, 1), experts.masked_fill(~starts, -1)
