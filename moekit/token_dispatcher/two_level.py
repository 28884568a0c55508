"""Two-level dispatch: a token crosses to a node once, fans out inside it, and returns as one summed row.

With nodes {0, 1} and {2, 3}, a token on rank 1 whose experts are on ranks 0, 2 and 3 goes

    across the nodes   1 → 1    1 → 3           once to each node's relay
    within them        1 → 0    3 → 2, 3 → 3    once to each rank

Both hops are all-to-alls on the layer's own group, in which most pairs exchange nothing. So there is no further
communicator, and no order between communicators to get wrong. levels.py says when the second hop pays.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.distributed.collectives import AllToAll, Wait
from moekit.distributed.nodes import Nodes
from moekit.distributed.placement import ExpertPlacement
from moekit.distributed.traffic import ByteCounter
from moekit.kernels import eager
from moekit.kernels.permute.owners import count_by_owner, distinct_owners, ids_in_routes
from moekit.kernels.permute.permutation import Permutation, permute, sort_slots, unpermute
from moekit.kernels.permute.tree import sum_tree
from moekit.token_dispatcher.counts import TokenCounts


class FanOut:
    """A relay's copies of the rows that it receives. The first to arrive are the routes, which say who needs one."""

    copy_to_row: Tensor  # for each copy that the relay sends on, the row that it received
    row_to_copies: Tensor
    rank_ends: Tensor | None  # if the copies are added in the tree of `moe_ep_invariant_combine`

    def __init__(
        self, sort_by_rank: Callable[[Tensor], Permutation], num_copies: int, backend: str, in_tree: bool
    ) -> None:
        self._sort_by_rank: Callable[[Tensor], Permutation] | None = sort_by_rank
        self.num_copies = num_copies
        self.backend = backend
        self.in_tree = in_tree

    def copy(self, rows: Tensor) -> Tensor:
        if self._sort_by_rank is not None:
            by_rank = self._sort_by_rank(rows)
            self._sort_by_rank = None
            self.copy_to_row = by_rank.row_to_token(self.num_copies)
            self.row_to_copies = by_rank.slot_to_row
            self.rank_ends = by_rank.group_ends if self.in_tree else None
        return permute(rows, self.copy_to_row, self.row_to_copies, self.backend)

    def sum(self, copies: Tensor) -> Tensor:
        if self.rank_ends is not None:
            return sum_tree(copies, self.row_to_copies, self.rank_ends, copies.dtype, self.backend)
        return unpermute(copies, self.copy_to_row, self.row_to_copies, self.backend)


class Relayed(NamedTuple):
    """Both hops as one collective. After the routes, the relay copies rows as they are, whatever they hold."""

    across: AllToAll
    within: AllToAll
    fan_out: FanOut
    is_reversed: bool = False

    def reversed(self) -> "Relayed":
        return Relayed(self.across.reversed(), self.within.reversed(), self.fan_out, not self.is_reversed)

    @eager.uncompiled
    def start(self, rows: Tensor) -> Wait:
        """The caller's work overlaps the hop across the nodes, which is the slow one."""
        if self.is_reversed:
            return self.across.start(self.fan_out.sum(self.within.start(rows)()))
        at_relay = self.across.start(rows)
        return lambda: self._pass_on(at_relay)

    @eager.uncompiled
    def _pass_on(self, at_relay: Wait) -> Tensor:
        return self.within.start(self.fan_out.copy(at_relay()))()


class Relays:
    """Plans both hops for a dispatcher. `destinations` is its method of that name.

    The one exchange of counts also has each rank's rows for each node, which fixes the splits of both hops.
    """

    def __init__(
        self,
        nodes: Nodes,
        rank: int,
        group: ProcessGroup | None,
        destinations: Callable[[Tensor], Tensor],
        backend: str,
        in_tree: bool,
    ) -> None:
        self.nodes = nodes
        self.rank = rank
        self.group = group
        self.destinations = destinations
        self.backend = backend
        self.in_tree = in_tree
        self._num_ranks = len(nodes.of_rank)
        self._as_owners = ExpertPlacement(nodes.count, ep_size=nodes.count)  # to owners.py, a node is a rank's expert
        self._tables: dict[torch.device, _Tables] = {}

    @eager.uncompiled
    def count(self, expert_ids: Tensor) -> Tensor:
        """[nodes]: the rows that this rank has for each."""
        return count_by_owner(self._nodes_of(expert_ids), self._as_owners, self.backend)[0]

    def sort_by_relay(self, expert_ids: Tensor) -> Permutation:
        """A token's slots are its nodes, so their sum has one order on every rank."""
        nodes = distinct_owners(self._nodes_of(expert_ids), self._as_owners, self.backend)
        return sort_slots(self._tables_on(nodes.device).node_to_relay[nodes], self._num_ranks, self.backend)

    def collective(self, counts: TokenCounts, top_k: int, sent: ByteCounter) -> Relayed:
        rank = self.rank
        node = self.nodes.of_rank[rank]
        to_relays = self._rows_for_relays(counts)
        relay_of_source = self.nodes.relays[:, node]
        passed_on = counts.rows[relay_of_source == rank].sum(0) * (self.nodes.of_rank == node)
        from_relays = np.bincount(relay_of_source, counts.rows[:, rank], self._num_ranks).astype(int)

        def sort_by_rank(routes: Tensor) -> Permutation:
            ranks = self.destinations(ids_in_routes(routes, top_k))
            return sort_slots(self._tables_on(ranks.device).rank_if_here[ranks], self._num_ranks, self.backend)

        return Relayed(
            AllToAll(self.group, to_relays[rank].tolist(), to_relays[:, rank].tolist(), sent),
            AllToAll(self.group, passed_on.tolist(), from_relays.tolist(), sent),
            FanOut(sort_by_rank, int(passed_on.sum()), self.backend, self.in_tree),
        )

    def most_rows(self, counts: TokenCounts) -> int:
        """The most that any relay receives."""
        return int(self._rows_for_relays(counts).sum(0).max())

    def _rows_for_relays(self, counts: TokenCounts) -> np.ndarray:
        """[source, relay]."""
        rows = np.zeros_like(counts.rows)
        np.put_along_axis(rows, self.nodes.relays, counts.extra[:, : self.nodes.count], axis=1)
        return rows

    def _nodes_of(self, expert_ids: Tensor) -> Tensor:
        return self._tables_on(expert_ids.device).rank_to_node[self.destinations(expert_ids)]

    def _tables_on(self, device: torch.device) -> "_Tables":
        if device not in self._tables:
            nodes = self.nodes.of_rank
            here = np.where(nodes == nodes[self.rank], np.arange(len(nodes)), -1)
            lists = nodes.tolist(), self.nodes.relays[self.rank].tolist(), here.tolist()
            self._tables[device] = _Tables(*(torch.tensor([*each, -1], device=device) for each in lists))
        return self._tables[device]


class _Tables(NamedTuple):
    """Each ends in a -1, so that an index of -1 stays -1."""

    rank_to_node: Tensor
    node_to_relay: Tensor  # for this rank's tokens
    rank_if_here: Tensor  # -1 for a rank on another node
