"""Which ranks of a group share a node, and through which rank a token enters another node.

A token's relay on a node is the rank with the sender's place there. With nodes of three ranks and of two:

    rank               0 1 2   3 4
    relay on node 0    0 1 2   0 1
    relay on node 1    3 4 3   3 4
"""

import hashlib
import os
import socket
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Nodes:
    """`labels` has one for each rank, and ranks with the same share a node."""

    def __init__(self, labels: Sequence[Hashable]) -> None:
        numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
        self.count = len(numbers)
        self.of_rank = np.array([numbers[label] for label in labels])
        self.members = [np.flatnonzero(self.of_rank == node) for node in range(self.count)]
        places = np.empty_like(self.of_rank)
        for ranks in self.members:
            places[ranks] = np.arange(len(ranks))
        self.relays = np.stack([ranks[places % len(ranks)] for ranks in self.members], axis=1)  # [source, node]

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


def node_label(rank: int, ranks_per_node: int | str | None) -> int:
    """A number that the ranks of one node have in common, and that fits an int64.

    For "auto", a node is what NCCL takes for a host, and so keeps off the network. That needs no launcher's help.
    The boot id tells apart machines whose containers have one name. Each torchrun, `GROUP_RANK`, is a node too.
    """
    if isinstance(ranks_per_node, int):
        return rank // ranks_per_node
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname() + _boot_id()
    return int.from_bytes(hashlib.sha256(repr((host, os.environ.get("GROUP_RANK"))).encode()).digest()[:7])


def _boot_id() -> str:
    try:
        return _BOOT_ID.read_text()
    except OSError:  # a sandbox may hide it, or forbid it
        return ""
