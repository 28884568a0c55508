"""Whether `ranks_per_node="auto"` takes one level or two, from the rows that each would send between nodes.

Only the layout counts, with all experts equally popular. The sums are exact, so all ranks find the same answer.
For top-8 of 64 experts on two nodes of four ranks, a token has this many rows for the other node, on average:

    stock, once to each expert     4
    one level, once to each rank   2.72
    two levels, once to each node  0.998
"""

from collections import Counter
from collections.abc import Collection
from fractions import Fraction
from math import comb
from typing import NamedTuple

from moekit.config.derived import GroupLimit
from moekit.distributed.nodes import Nodes
from moekit.distributed.placement import ExpertPlacement

LEAST_SAVING = Fraction(1, 4)  # of the bytes between nodes, to pay for the second hop


class RowsAcross(NamedTuple):
    """That leave their node, if each rank has one token."""

    stock: Fraction
    one_level: Fraction
    two_levels: Fraction


def two_levels_pay(placement: ExpertPlacement, nodes: Nodes, top_k: int, limit: GroupLimit | None, width: int) -> bool:
    """Where they save enough, and where one level would send more than stock."""
    if any(len(set(ranks // placement.tp_size)) < len(ranks) for ranks in nodes.members):
        return True  # a node has two slices of an expert. One level sends a row to each, and stock one to the node
    rows = rows_across(placement, nodes, top_k, limit)
    if rows.two_levels <= (1 - LEAST_SAVING) * rows.one_level:
        return True
    # A step moves `width` 16-bit values four times. Twice, our row also has k ids and weights, and stock's one weight.
    exceeds_stock = rows.one_level * (8 * width + 16 * top_k) > rows.stock * (8 * width + 4)
    return exceeds_stock and rows.two_levels < rows.one_level


def rows_across(placement: ExpertPlacement, nodes: Nodes, top_k: int, limit: GroupLimit | None) -> RowsAcross:
    num_experts = placement.num_experts
    count = placement.experts_per_rank
    stock = one_level = two_levels = Fraction()
    for ranks in nodes.members:
        senders = placement.num_ranks - len(ranks)
        by_rank = [range(owner * count, (owner + 1) * count) for owner in (ranks // placement.tp_size).tolist()]
        on_node = set().union(*by_rank)
        stock += senders * Fraction(top_k * len(on_node), num_experts)
        one_level += senders * sum(_chance_of_any(each, num_experts, top_k, limit) for each in by_rank)
        two_levels += senders * _chance_of_any(on_node, num_experts, top_k, limit)
    return RowsAcross(stock, one_level, two_levels)


def _chance_of_any(experts: Collection[int], num_experts: int, top_k: int, limit: GroupLimit | None) -> Fraction:
    """That a token takes one of `experts`, if it keeps groups at random, and takes `top_k` experts from those."""
    groups, kept = (limit.num_groups, limit.kept_groups) if limit else (1, 1)
    group_size = num_experts // groups
    shares = Counter(expert // group_size for expert in experts).values()  # of each group that has any of them
    ways = Counter({(0, 0): 1})  # to keep so many of those groups, with so many of `experts` in them
    for share in shares:
        ways += Counter({(taken + 1, among + share): n for (taken, among), n in ways.items() if taken < kept})
    allowed = kept * group_size
    top_k = min(top_k, allowed)  # a router of the user's own may give more slots, and leave some empty
    misses = sum(
        n * comb(groups - len(shares), kept - taken) * comb(allowed - among, top_k)
        for (taken, among), n in ways.items()
    )
    return 1 - Fraction(misses, comb(groups, kept) * comb(allowed, top_k))
