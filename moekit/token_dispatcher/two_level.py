"""Two-level dispatch: a token crosses to a node once, fans out inside it, and returns as one summed row.

With nodes {0, 1} and {2, 3}, a token on rank 1 whose experts are on ranks 0, 2 and 3 goes

    across the nodes   1 → 1    1 → 3           once to each node's relay
    within them        1 → 0    3 → 2, 3 → 3    once to each rank

Both hops are all-to-alls on the layer's own group, in which most pairs exchange nothing. So there is no further
communicator, and no order between communicators to get wrong.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.distributed.agreement import on_device
from moekit.distributed.collectives import AllToAll, Wait
from moekit.distributed.nodes import Nodes, check_nodes, find_nodes
from moekit.distributed.placement import ExpertPlacement
from moekit.distributed.traffic import ByteCounter
from moekit.kernels.permute.owners import count_by_owner, distinct_owners
from moekit.kernels.permute.permutation import permute, sort_slots, unpermute
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher, DispatchHandle
from moekit.token_dispatcher.counts import Counts, TokenCounts


class Relayed(NamedTuple):
    """Both hops as one collective. The relay copies rows as they are, whatever they hold."""

    across: AllToAll
    within: AllToAll
    copy_to_row: Tensor  # on the relay: for each copy that it sends on, the row that it received
    row_to_copies: Tensor
    backend: str
    is_reversed: bool = False

    def reversed(self) -> "Relayed":
        return self._replace(
            across=self.across.reversed(), within=self.within.reversed(), is_reversed=not self.is_reversed
        )

    def start(self, rows: Tensor) -> Wait:
        """The caller's work overlaps the hop across the nodes, which is the slow one."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.start)(rows)
        maps = self.copy_to_row, self.row_to_copies, self.backend
        if self.is_reversed:
            return self.across.start(unpermute(self.within.start(rows)(), *maps))
        at_relay = self.across.start(rows)
        return lambda: self.within.start(permute(at_relay(), *maps))()


class TwoLevelDispatcher(AllToAllDispatcher):
    """The one exchange of counts also has each rank's rows for each relay, which fixes the splits of both hops."""

    def __init__(self, placement: ExpertPlacement, *args: Any, extra_counts: int = 0, **keywords: Any) -> None:
        super().__init__(placement, *args, extra_counts=placement.num_ranks + extra_counts, **keywords)
        self._tables: dict[torch.device, Tensor] = {}
        check_nodes(placement.num_ranks, self.options.ranks_per_node)

    @cached_property
    def nodes(self) -> Nodes:
        """Found in the first call, so that building a layer takes no collective."""
        assert self.group is not None
        assert self.options.ranks_per_node is not None
        return find_nodes(self.group, self.options.ranks_per_node)

    def own_counts(self, tokens: Tensor, routing: Routing) -> tuple[Tensor, ...]:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.own_counts)(tokens, routing)
        self.check_agreement(tokens.device)  # before the ranks look for their nodes
        for_each_relay = self._on_relays(count_by_owner, routing.expert_ids)[0]
        return *super().own_counts(tokens, routing), for_each_relay

    def plan(self, tokens: Tensor, routing: Routing, counts: Counts | None, sent: ByteCounter) -> DispatchHandle:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.plan)(tokens, routing, counts, sent)
        if not self.nodes.have_two_levels:
            return super().plan(tokens, routing, counts, sent)
        ids = routing.expert_ids
        by_relay = sort_slots(self._on_relays(distinct_owners, ids), self.placement.num_ranks, self.backend)
        counts = self.read(tokens, routing, counts, sent)
        across, within = self._hops(counts, sent)
        row_to_token = by_relay.row_to_token(sum(across.send_counts))

        # The ids go ahead, so that the relay knows where to send all that follows.
        relayed_ids = across.start(ids.int().index_select(0, row_to_token))().to(ids.dtype)
        on_this_node = self._tables_on(ids.device)[1][self.destinations(relayed_ids)]
        by_rank = sort_slots(on_this_node, self.placement.num_ranks, self.backend)
        copy_to_row = by_rank.row_to_token(sum(within.send_counts))
        collective = Relayed(across, within, copy_to_row, by_rank.slot_to_row, self.backend)
        return DispatchHandle(counts, collective, row_to_token, by_relay.slot_to_row)

    def most_rows(self, counts: TokenCounts) -> int:
        at_relays = self._rows_for_relays(counts).sum(0).max() if self.nodes.have_two_levels else 0
        return max(super().most_rows(counts), int(at_relays))

    def _rows_for_relays(self, counts: TokenCounts) -> np.ndarray:
        return counts.extra[:, : self.placement.num_ranks]

    def _hops(self, counts: TokenCounts, sent: ByteCounter) -> tuple[AllToAll, AllToAll]:
        rank = self.placement.rank
        relays = self.nodes.relays
        to_relays = self._rows_for_relays(counts)
        passed_on = (counts.rows * (relays == rank)).sum(0)
        from_relays = np.bincount(relays[:, rank], counts.rows[:, rank], len(relays)).astype(int)
        return (
            AllToAll(self.group, to_relays[rank].tolist(), to_relays[:, rank].tolist(), sent),
            AllToAll(self.group, passed_on.tolist(), from_relays.tolist(), sent),
        )

    def _on_relays(self, function: Callable[..., Tensor], expert_ids: Tensor) -> Tensor:
        """A function of owners.py, for which each of a token's relays is an expert with a rank of its own."""
        relays = self._tables_on(expert_ids.device)[0][self.destinations(expert_ids)]
        one_each = ExpertPlacement(self.placement.num_ranks, ep_size=self.placement.num_ranks)
        return function(relays, one_each, self.backend)

    def _tables_on(self, device: torch.device) -> Tensor:
        """For each rank: this one's relay to it, and itself if it is on this node. A last column keeps -1 as -1."""
        if device not in self._tables:
            rank = self.placement.rank
            with on_device(device):  # the first use of `nodes`
                nodes = self.nodes.of_rank
            neighbours = np.where(nodes == nodes[rank], np.arange(len(nodes)), -1)
            tables = np.pad([self.nodes.relays[rank], neighbours], ((0, 0), (0, 1)), constant_values=-1)
            self._tables[device] = torch.tensor(tables.tolist(), device=device)
        return self._tables[device]
