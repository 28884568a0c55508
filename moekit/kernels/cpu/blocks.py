"""Cutting the sorted rows into blocks that stay in a core's cache, and sharing them among the cores."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple, TypeVar

from torch import Tensor

from moekit.kernels.cpu import threads
from moekit.kernels.operands import Call

Result = TypeVar("Result")

_ELEMENTS = 2**19  # in a block's widest tensor, unless one expert alone has more


class Block(NamedTuple):
    """Consecutive experts that have rows. Each has its own GEMMs, and they share every other op."""

    rows: slice
    experts: list[int]
    sizes: list[int]

    def split(self, *tensors: Tensor) -> Iterator[tuple]:
        """Each expert's number, with its rows of tensors that hold the block's."""
        if len(self.experts) == 1:
            return iter([(self.experts[0], *tensors)])
        return zip(self.experts, *(tensor.split_with_sizes(self.sizes) for tensor in tensors), strict=True)


def cut(call: Call) -> list[Block]:
    # On a GPU a block is one expert, since adding two rows to one token at once would take atomics.
    most = _ELEMENTS // max(call.experts.weight1[0].shape) if call.x.is_cpu else 0
    blocks: list[Block] = []
    for expert, (start, end) in enumerate(pairwise([0, *call.permutation.group_ends.tolist()])):
        if start == end:
            continue
        first = blocks.pop() if blocks and end - blocks[-1].rows.start <= most else Block(slice(start, end), [], [])
        first.experts.append(expert)
        first.sizes.append(end - start)
        blocks.append(Block(slice(first.rows.start, end), first.experts, first.sizes))
    return blocks


def run(work: Callable[[Block], Result], finish: Callable[[Result], object], blocks: list[Block], call: Call) -> None:
    """`finish(work(block))` for each block, with the calls of `finish` in an order that timing cannot change."""
    together: list[Block] = []
    # A user's own activation is not known to be safe in threads.
    if len(blocks) > 1 and call.x.is_cpu and call.activation.is_named and (count := threads.available()) > 1:
        # A block that would leave the other cores idle for long gets all of them instead.
        together = [block for block in blocks if 2 * count * sum(block.sizes) <= blocks[-1].rows.stop]
        if len(together) < count:
            together = []
    shared = {block.rows.start for block in together}
    for block in blocks:
        if block.rows.start not in shared:
            finish(work(block))
    if together:
        threads.side_by_side(work, finish, together)
