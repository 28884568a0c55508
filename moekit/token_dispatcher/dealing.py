"""Cutting one dispatch into passes, in none of which a rank receives more than `max_rows` rows."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.distributed.collectives import AllToAll, Collective
from moekit.distributed.traffic import ByteCounter
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher, DispatchHandle
from moekit.token_dispatcher.base import LocalExperts
from moekit.token_dispatcher.counts import TokenCounts
from moekit.token_dispatcher.two_level import TwoLevelDispatcher


class Deal(NamedTuple):
    handle: DispatchHandle  # its maps have the rows of all passes, one pass after another
    collectives: list[Collective]  # for each pass
    sizes: list[int]  # the rows that this rank sends in each


def deal(
    dispatcher: AllToAllDispatcher,
    tokens: Tensor,
    routing: Routing,
    experts: LocalExperts,
    counts: TokenCounts,
    max_rows: int,
) -> Deal:
    sent = dispatcher.traffic.counter(experts.module.training)
    num_passes = count_passes(counts, dispatcher.most_rows(counts), max_rows)
    if num_passes > 1 and isinstance(dispatcher, TwoLevelDispatcher) and dispatcher.nodes.have_two_levels:
        return _deal_tokens(dispatcher, tokens, routing, experts, counts, num_passes, max_rows)
    handle = dispatcher.plan(tokens, routing, counts, sent)
    if num_passes == 1:
        return Deal(handle, [handle.collective], [len(handle.row_to_token)])
    return _deal_rows(dispatcher, handle, num_passes, sent)


def count_passes(counts: TokenCounts, most_rows: int, max_rows: int) -> int:
    """Every rank finds the same number."""
    for_rows = -(-most_rows // max_rows)
    if for_rows <= 1:
        return 1
    # A popular rank's rows also have more routes each, and Z has a row for each route.
    routes = counts.routes.sum(0)
    return max(for_rows, int(np.ceil(routes.max() / max(routes.mean(), max_rows))))


def _deal_rows(dispatcher: AllToAllDispatcher, handle: DispatchHandle, num_passes: int, sent: ByteCounter) -> Deal:
    """The rows bound for a rank go to the passes in turn, like cards. So the counts at hand give every split."""
    rank = dispatcher.placement.rank
    rows = handle.counts.rows
    ends = rows.cumsum(0)  # of each source's run, among all the rows for a destination
    passes = np.arange(num_passes)[:, None]

    def in_each_pass(ends: np.ndarray, sizes: np.ndarray) -> list[list[int]]:
        """How many of the places from `ends - sizes` up to `ends` have each pass's remainder."""
        return ((passes - ends + sizes) // num_passes - (passes - ends) // num_passes).tolist()

    send_counts = in_each_pass(ends[rank], rows[rank])
    splits = zip(send_counts, in_each_pass(ends[:, rank], rows[:, rank]), strict=True)
    collectives: list[Collective] = [AllToAll(dispatcher.group, out, back, sent) for out, back in splits]
    return Deal(_order_by_pass(handle, rank, num_passes), collectives, list(map(sum, send_counts)))


def _order_by_pass(handle: DispatchHandle, rank: int, num_passes: int) -> DispatchHandle:
    """From rows by destination to rows by pass and then by destination."""
    table = handle.counts.table
    sent_so_far = table[: rank + 1, : len(table)]
    ends = sent_so_far[-1].cumsum(0)
    rows = torch.arange(len(handle.row_to_token), dtype=torch.int32, device=ends.device)
    shift = sent_so_far.sum(0) - ends  # from a row here to its place among all the rows for its destination
    pass_of_row = (rows + shift[torch.searchsorted(ends, rows, right=True)]) % num_passes
    new_to_old = pass_of_row.argsort(stable=True)
    old_to_new = F.pad(torch.empty_like(rows).scatter_(0, new_to_old, rows), (0, 1), value=-1)
    return handle._replace(row_to_token=handle.row_to_token[new_to_old], slot_to_row=old_to_new[handle.slot_to_row])


def _deal_tokens(
    dispatcher: AllToAllDispatcher,
    tokens: Tensor,
    routing: Routing,
    experts: LocalExperts,
    whole: TokenCounts,
    num_passes: int,
    max_rows: int,
) -> Deal:
    """With a relay, whole tokens go to the passes in turn, so that each still crosses to a node once.

    Each pass then has to be counted. If one turns out too large, the tokens are dealt again, to more passes.
    """
    placement = dispatcher.placement
    sent = dispatcher.traffic.counter(experts.module.training)
    ids = routing.expert_ids
    while True:
        first = placement.rank * num_passes // placement.num_ranks
        pass_of_token = torch.arange(first, first + len(ids), device=ids.device)[:, None] % num_passes
        parts = [routing._replace(expert_ids=ids.masked_fill(pass_of_token != each, -1)) for each in range(num_passes)]
        tables = [dispatcher.count(tokens, part, experts) for part in parts]
        counts = [dispatcher.read(tokens, routing, table, sent) for table in tables]
        if (most_rows := max(map(dispatcher.most_rows, counts))) <= max_rows:
            break
        num_passes = -(-num_passes * most_rows // max_rows)

    handles = [dispatcher.plan(tokens, part, count, sent) for part, count in zip(parts, counts, strict=True)]
    sizes = [len(each.row_to_token) for each in handles]
    slot_to_row = handles[0].slot_to_row
    for start, each in zip(np.cumsum(sizes).tolist(), handles[1:], strict=False):
        slot_to_row = torch.where(each.slot_to_row < 0, slot_to_row, each.slot_to_row + start)
    row_to_token = torch.cat([each.row_to_token for each in handles])
    handle = handles[-1]._replace(counts=whole, row_to_token=row_to_token, slot_to_row=slot_to_row)
    return Deal(handle, [each.collective for each in handles], sizes)
