"""Which ranks of a group share a node, and through which rank a token enters another node.

A token's relay on a node is the rank with the sender's place there. With nodes of three ranks and of two:

    rank               0 1 2   3 4
    relay on node 0    0 1 2   0 1
    relay on node 1    3 4 3   3 4
"""

import os
import socket
from collections.abc import Hashable, Sequence
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
from torch.distributed import ProcessGroup

from moekit.distributed.agreement import from_group


class Nodes:
    """`labels` has one for each rank, and ranks with the same share a node."""

    def __init__(self, labels: Sequence[Hashable]) -> None:
        numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
        self.count = len(numbers)
        self.of_rank = np.array([numbers[label] for label in labels])
        members = [np.flatnonzero(self.of_rank == node) for node in range(self.count)]
        places = np.empty_like(self.of_rank)
        for ranks in members:
            places[ranks] = np.arange(len(ranks))
        on_each_node = np.stack([ranks[places % len(ranks)] for ranks in members], axis=1)
        self.relays = on_each_node[:, self.of_rank]  # [source, destination]

    @property
    def have_two_levels(self) -> bool:
        """With one node, or one rank on each, a relay would save nothing."""
        return 1 < self.count < len(self.of_rank)


def check_nodes(num_ranks: int, ranks_per_node: int | str | None) -> None:
    """A rank that is alone sends nothing, so any number suits it."""
    if isinstance(ranks_per_node, int) and num_ranks > 1 and num_ranks % ranks_per_node:
        raise ValueError(
            f"ranks_per_node={ranks_per_node} does not divide the {num_ranks} ranks that share the experts. "
            "Give the number of those ranks that a node has, or 'auto'."
        )


_found: WeakKeyDictionary[ProcessGroup, Nodes] = WeakKeyDictionary()


def find_nodes(group: ProcessGroup, ranks_per_node: int | Literal["auto"]) -> Nodes:
    """For "auto", the first call for a group is a collective.

    Ranks share a node if they have one host name and were started by one torchrun, whose number is `GROUP_RANK`.
    """
    if ranks_per_node != "auto":
        return Nodes([rank // ranks_per_node for rank in range(group.size())])
    if group not in _found:
        _found[group] = Nodes(from_group((socket.gethostname(), os.environ.get("GROUP_RANK")), group))
    return _found[group]
