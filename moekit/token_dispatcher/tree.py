"""`moe_ep_invariant_combine` on the wire. kernels/permute/tree.py has the tree.

Each rank's row is the sum of a subtree. It comes back in fp32, and the token's own rank finishes the tree. Everything
else travels in the tokens' dtype: x, dY and dX.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moekit.config import Config, DispatchOptions, check_values
from moekit.distributed.collectives import Collective, Wait
from moekit.distributed.nodes import Nodes
from moekit.kernels import eager
from moekit.kernels.dtypes import working_dtype
from moekit.kernels.permute.permutation import permute
from moekit.kernels.permute.tree import sum_tree

OPTION = "moe_ep_invariant_combine"


class Tree(NamedTuple):
    """Gathers tokens [T, H] into rows, and sends those by `outward`. Reversed, it returns each token's sum."""

    outward: Collective
    backend: str
    row_to_token: Tensor
    slot_to_row: Tensor
    group_ends: Tensor  # which say where each row is in the tree
    dtype: torch.dtype  # of the sums
    is_reversed: bool = False

    def reversed(self) -> "Tree":
        return eager.replaced(self, is_reversed=not self.is_reversed)

    @eager.uncompiled
    def start(self, rows: Tensor) -> Wait:
        if not self.is_reversed:
            return self.outward.start(permute(rows, self.row_to_token, self.slot_to_row, self.backend))
        if rows.dtype != working_dtype(rows.dtype):
            raise ValueError(
                f"{OPTION} needs the experts' sums unrounded, but they are {rows.dtype}. "
                "Remove the hook or the wrapper of the experts that casts their output."
            )
        returned = self.outward.reversed().start(rows)
        return lambda: sum_tree(returned(), self.slot_to_row, self.group_ends, self.dtype, self.backend)


def are_subtrees(nodes: Nodes) -> bool:
    """Whether each node's ranks are a half, a quarter, an eighth... of all. Only then may a relay add their rows."""
    return all(
        len(ranks).bit_count() == 1 and ranks[0] // len(ranks) == ranks[-1] // len(ranks) for ranks in nodes.members
    )


def check_layout(ep_size: int, tp_size: int, options: DispatchOptions, config: "Config | None") -> None:
    """Refuse whatever would give other bits at another EP."""
    if ep_size.bit_count() != 1:
        raise ValueError(f"{OPTION} needs a power of two of expert-parallel ranks, not {ep_size}.")
    if tp_size > 1:
        raise ValueError(
            f"{OPTION} needs each expert whole on one rank, but expert_tensor_parallel_size={tp_size}. Set it to 1."
        )
    check_values(options, {"dispatch_dtype": (None,)}, OPTION)  # a rank that is alone does not quantise
    if limit := getattr(config, "moe_router_topk_limited_devices", None):
        raise ValueError(
            f"{OPTION} does not support moe_router_topk_limited_devices={limit}, which routes by the EP size. "
            "Give the limit as moe_router_num_groups and moe_router_group_topk."
        )
