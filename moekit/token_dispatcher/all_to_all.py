"""The expert-parallel dispatcher: a token crosses the network once per destination rank.

The receiver runs all of its experts that the token chose, sums their weighted outputs and returns one row.
S is the number of rows that a rank sends, and R the number that it receives. A route is a (token, expert) pair.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.config import Config, DispatchOptions, group_limit
from moekit.distributed.collectives import (
    AllToAll,
    Collective,
    Wait,
    join_backward,
    start_return,
    start_transfer,
    transfer,
)
from moekit.distributed.nodes import Nodes, check_nodes, node_label
from moekit.distributed.placement import ExpertPlacement
from moekit.distributed.traffic import ByteCounter, Traffic
from moekit.kernels import eager
from moekit.kernels.permute.owners import count_by_owner, distinct_owners, join_routes, split_routes
from moekit.kernels.permute.permutation import Permutation, permute, sort_slots, unpermute
from moekit.router.router import Routing
from moekit.token_dispatcher import fp8
from moekit.token_dispatcher.base import Dispatcher, PendingDispatch, Received, split_tokens
from moekit.token_dispatcher.counts import CallForm, CountExchange, Counts, NeedsGrad, TokenCounts
from moekit.token_dispatcher.levels import two_levels_pay
from moekit.token_dispatcher.tree import Tree, are_subtrees
from moekit.token_dispatcher.two_level import Relays

# On a CPU, copying this many bytes of a rank's rows costs about as much as starting a collective.
_MAX_COALESCED_BYTES = 2**20


class DispatchHandle(NamedTuple):
    counts: TokenCounts
    collective: Collective  # takes the rows out. Reversed, it brings the results back
    row_to_token: Tensor  # [S]
    slot_to_row: Tensor  # [T, n]: each token's rows, padded with -1
    tree: Tree | None = None  # with `moe_ep_invariant_combine`, how the results come back


class AllToAllDispatcher(Dispatcher[DispatchHandle]):
    """The ranks of `group` may hold any number of tokens. If their `config` or `options` differ, all raise.

    `counting_group` has the same ranks. With a communicator of its own, counting need not wait behind other rows.
    `extra_counts` is the total length of the `extra` arguments of `count`.
    """

    nodes: Nodes | None = None  # from the first call on, unless `ranks_per_node` is None
    relays: Relays | None = None  # if the rows go in two levels
    sends_to_every_rank = False  # whatever the routing

    def __init__(
        self,
        placement: ExpertPlacement,
        group: ProcessGroup | None,
        options: DispatchOptions | None = None,
        *,
        config: "Config | None" = None,
        backend: str = "auto",
        counting_group: ProcessGroup | None = None,
        extra_counts: int = 0,
    ) -> None:
        self.placement = placement
        self.group = group if placement.num_ranks > 1 else None
        self.options = options or DispatchOptions()
        self.backend = backend
        self.traffic = Traffic()
        fixed = {"num_moe_experts": placement.num_experts, "the dispatcher": type(self).__name__, **vars(self.options)}
        counting_group = self.group and (counting_group or self.group)
        self.count_exchange = CountExchange(counting_group, fixed, config, extra_counts, self.options.overlap_chunks)
        self.counts_length = self.count_exchange.length
        self._config = config
        self._seeks_nodes = self.group is not None and self.options.ranks_per_node is not None
        check_nodes(placement.num_ranks, self.options.ranks_per_node)

    def count(self, tokens: Tensor, routing: Routing, experts_train: bool, *extra: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            eager.refuse_export("a layer with ep_group")
        if self._seeks_nodes:
            self._find_nodes(tokens, routing)
        needs_grad = NeedsGrad.TOKENS * tokens.requires_grad + NeedsGrad.WEIGHTS * routing.weights.requires_grad
        needs_grad = (needs_grad or NeedsGrad.EXPERTS * experts_train) * torch.is_grad_enabled()
        counts = [*self.own_counts(tokens, routing), *extra]
        if self.options.overlap_chunks > 1:
            counts += self.chunks_counts(tokens, routing, *extra)
        return self.count_exchange.start(counts, needs_grad, CallForm.of(tokens, routing))

    def plan(self, tokens: Tensor, routing: Routing, counts: Counts | None, sent: ByteCounter) -> DispatchHandle:
        """The sort by destination is queued first, so that the device has work while the host waits for `counts`."""
        if self.relays is not None:
            return self._plan_two_levels(self.relays, tokens, routing, counts, sent)
        permutation = sort_slots(self.destinations(routing.expert_ids), self.placement.num_ranks, self.backend)
        token_counts = self.read(tokens, routing, counts, sent)
        send_counts = token_counts.rows[self.placement.rank].tolist()
        receive_counts = token_counts.rows[:, self.placement.rank].tolist()
        collective = AllToAll(self.group, send_counts, receive_counts, sent)
        handle = DispatchHandle(
            token_counts, collective, permutation.row_to_token(sum(send_counts)), permutation.slot_to_row
        )
        return self._with_tree(handle, permutation, tokens) if self.options.moe_ep_invariant_combine else handle

    def dispatch(self, tokens: Tensor, routing: Routing, handle: DispatchHandle) -> PendingDispatch:
        """The routes [S, 2k] travel ahead of the rows [S, H].

        On a GPU with one hardware queue, a second transfer holds up the kernels behind it until the first has ended.
        So the short one goes first. `start_transfer` sends them, and calling the result waits for their arrival.
        """
        routes = join_routes(*routing)
        if not (routes.requires_grad and tokens.requires_grad):
            routes = join_backward(routes, bool(handle.counts.needs_grad & NeedsGrad.WEIGHTS))
            tokens = join_backward(tokens, bool(handle.counts.needs_grad & NeedsGrad.TOKENS))
        collective = handle.collective
        if self.options.dispatch_dtype == "fp8":
            quantised = fp8.Quantised(collective, self.backend, handle.row_to_token, handle.slot_to_row)
            wait = start_transfer([collective, quantised], self.gather_rows(routes, handle), tokens)
        elif tokens.is_cpu and _should_coalesce(tokens, routes, handle.counts):
            wait = start_transfer([collective], self.gather_rows(torch.cat([routes, tokens], dim=1), handle))
        else:
            wait = start_transfer([collective] * 2, self.gather_rows(routes, handle), self.gather_rows(tokens, handle))
        top_k = routing.expert_ids.shape[1]
        return lambda: self.unpack(handle, top_k, *wait())

    def unpack(self, handle: DispatchHandle, k: int, routes: Tensor, rows: Tensor | None = None) -> Received:
        """On the receiver: `routes` [R, 2k] and `rows` [R, H], or both in `routes`."""
        if rows is None:
            parts = routes.split_with_sizes([2 * k, routes.shape[1] - 2 * k], dim=1)
            routes = parts[0].clone()
            rows = parts[1].clone()  # a hook on the experts may reshape them, or write to them
        expert_ids, weights = split_routes(routes, self.placement, self.backend)
        num_routes = sum(handle.counts.routes[:, self.placement.rank].tolist())
        return Received(rows, expert_ids, weights, min(num_routes, expert_ids.numel()))

    def combine(self, rows: Tensor, handle: DispatchHandle) -> Tensor:
        if not rows.requires_grad:
            rows = join_backward(rows, bool(handle.counts.needs_grad))
        if handle.tree or self.options.dispatch_dtype == "fp8":
            return self.start_combine(rows, handle)()
        return self.sum_by_token(transfer(handle.collective.reversed(), rows), handle)

    def start_combine(self, rows: Tensor, handle: DispatchHandle) -> Wait:
        rows = join_backward(rows, bool(handle.counts.needs_grad))
        if handle.tree:
            return start_return(handle.tree, rows, "moe_ep_invariant_combine")
        if self.options.dispatch_dtype == "fp8":
            outward = fp8.Quantised(handle.collective, self.backend, handle.row_to_token, handle.slot_to_row)
            return start_return(outward, rows, "dispatch_dtype='fp8'")
        wait = start_transfer([handle.collective.reversed()], rows)
        return lambda: self.sum_by_token(wait()[0], handle)

    def chunks_counts(self, tokens: Tensor, routing: Routing, *extra: Tensor) -> list[Tensor]:
        """For `overlap_chunks`: the counts of the call again, once for each chunk."""
        chunks = split_tokens(tokens, routing, self.options.overlap_chunks)
        return [each for chunk in chunks for each in (*self.own_counts(*chunk), *extra)]

    def count_chunks(
        self, chunks: Sequence[tuple[Tensor, Routing]], whole: TokenCounts, sent: ByteCounter
    ) -> list[TokenCounts]:
        """The counts of each chunk of a call whose `whole` counts are known. It takes one exchange and one sync."""
        return self.count_exchange.exchange_chunks([self.own_counts(*chunk) for chunk in chunks], whole, sent)

    def check_agreement(self, device: torch.device, training: bool | None = None) -> None:
        sent = ByteCounter() if training is None else self.traffic.counter(training)  # a first check is only set-up
        self.count_exchange.check_agreement(device, training, sent)

    # One level or two. The first call chooses, so that building a layer takes no collective.

    @eager.uncompiled
    def _find_nodes(self, tokens: Tensor, routing: Routing) -> None:
        if eager.is_capturing(tokens.device):
            raise RuntimeError("Before it is captured, a layer needs one call, in which its ranks find their nodes.")
        label = node_label(self.placement.rank, self.options.ranks_per_node)
        labels, widths, top_ks = self.count_exchange.share(tokens.device, label, tokens.shape[1], routing[0].shape[1])
        nodes = Nodes(labels)
        # Rank 0's sizes count, so that ranks with others get as far as the error for that.
        self.use_nodes(nodes, self.takes_two_levels(nodes, top_ks[0], widths[0]))

    def takes_two_levels(self, nodes: Nodes, top_k: int, width: int) -> bool:
        if not nodes.have_two_levels or (self.options.moe_ep_invariant_combine and not are_subtrees(nodes)):
            return False
        if self.options.ranks_per_node != "auto" or self.sends_to_every_rank:
            return True
        limit = None if self._config is None else group_limit(self._config, self.placement.ep_size)
        return two_levels_pay(self.placement, nodes, top_k, limit, width)

    def use_nodes(self, nodes: Nodes, two_levels: bool) -> None:
        self.nodes = nodes
        self._seeks_nodes = False
        if two_levels:
            in_tree = self.options.moe_ep_invariant_combine
            self.relays = Relays(nodes, self.placement.rank, self.group, self.destinations, self.backend, in_tree)
            self.count_exchange.add_counts(nodes.count)
            self.counts_length = self.count_exchange.length

    @eager.uncompiled
    def _plan_two_levels(
        self, relays: Relays, tokens: Tensor, routing: Routing, counts: Counts | None, sent: ByteCounter
    ) -> DispatchHandle:
        by_relay = relays.sort_by_relay(routing.expert_ids)
        token_counts = self.read(tokens, routing, counts, sent)
        collective = relays.collective(token_counts, routing.expert_ids.shape[1], sent)
        row_to_token = by_relay.row_to_token(sum(collective.across.send_counts))
        handle = DispatchHandle(token_counts, collective, row_to_token, by_relay.slot_to_row)
        return self._with_tree(handle, by_relay, tokens) if self.options.moe_ep_invariant_combine else handle

    def _with_tree(self, handle: DispatchHandle, by_rank: Permutation, tokens: Tensor) -> DispatchHandle:
        """A relay's row stands for its whole node, and so may take the relay's own place in the tree."""
        maps = handle.row_to_token, handle.slot_to_row, by_rank.group_ends
        return eager.replaced(handle, tree=Tree(handle.collective, self.backend, *maps, tokens.dtype))

    # The other dispatchers override some of these.

    def own_counts(self, tokens: Tensor, routing: Routing) -> tuple[Tensor, ...]:
        """The rows [ranks] and the routes [ranks] that this rank has for each, and for two levels the rows [nodes]."""
        ids = routing.expert_ids
        counts = self.placement.for_each_rank(count_by_owner(ids, self.placement, self.backend)).unbind()
        return counts if self.relays is None else (*counts, self.relays.count(ids))

    def destinations(self, expert_ids: Tensor) -> Tensor:
        """[T, k] -> [T, n]: each rank that a token goes to, once. Any place may hold a -1."""
        return self.placement.owner_to_ranks(distinct_owners(expert_ids, self.placement, self.backend))

    def read(self, tokens: Tensor, routing: Routing, counts: Counts | None, sent: ByteCounter) -> TokenCounts:
        """Wait for the counts, unless the caller has."""
        if isinstance(counts, TokenCounts):
            return counts
        assert counts is not None
        return self.count_exchange.read(counts, CallForm.of(tokens, routing), sent)

    def most_rows(self, counts: TokenCounts) -> int:
        """The most that any rank receives."""
        return max(int(counts.rows.sum(0).max()), 0 if self.relays is None else self.relays.most_rows(counts))

    def gather_rows(self, per_token: Tensor, handle: DispatchHandle) -> Tensor:
        """[T, n] -> [S, n]."""
        return permute(per_token, handle.row_to_token, handle.slot_to_row, self.backend)

    def sum_by_token(self, rows: Tensor, handle: DispatchHandle) -> Tensor:
        """[S, H] -> [T, H]."""
        return unpermute(rows, handle.row_to_token, handle.slot_to_row, self.backend)


def _should_coalesce(tokens: Tensor, routes: Tensor, counts: TokenCounts) -> bool:
    """Whether a CPU's rows and routes share one collective. All ranks find the same answer."""
    if tokens.dtype != routes.dtype:
        return False
    if bool(counts.needs_grad & NeedsGrad.TOKENS) != bool(counts.needs_grad & NeedsGrad.WEIGHTS):
        return False  # or backward would carry a gradient that nobody wants
    mean_rows = counts.rows.sum() // len(counts.rows)
    return mean_rows * tokens.shape[1] * tokens.itemsize <= _MAX_COALESCED_BYTES
