"""`max_rank_load`: ranks with spare capacity compute some routes of the busiest, on replicas of their experts.

token_dispatcher/replica_plan.py decides which. Here the weights are copied to the replicas' ranks, and the replicas'
gradients return to their owners. A replica is an activation, so no optimizer or checkpoint sees it, and a parameter's
hooks run only once its whole gradient is back.
"""

import warnings
import zlib
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from moekit.distributed.collectives import AllToAll, start_transfer, tied
from moekit.distributed.placement import ExpertPlacement
from moekit.distributed.traffic import ByteCounter
from moekit.kernels import eager
from moekit.kernels.dtypes import working_dtype
from moekit.kernels.experts.low_rank import Adapters
from moekit.kernels.experts.op import Options
from moekit.kernels.experts.operands import ExpertWeights, PerExpert
from moekit.kernels.experts.wgrad import DeferredWgrad, main_grads, mark_added
from moekit.kernels.permute.permutation import count_slots
from moekit.moe.experts import Op
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.base import Dispatcher, split_tokens
from moekit.token_dispatcher.counts import Counts, NeedsGrad, TokenCounts
from moekit.token_dispatcher.pieces import PiecewiseDispatcher
from moekit.token_dispatcher.replica_plan import Replica, plan_replicas, readdress

_CANNOT_REPLICATE = -1  # in place of the checksum of which parameters train


class Rerouted(NamedTuple):
    """A micro-batch, as it is to be dispatched."""

    dispatcher: Dispatcher
    routing: Routing
    counts: Counts
    replicas: "Replicas | None"  # None on a step that is balanced as it is


class ReplicaPlanner:
    """Each expert's load travels with the counts of `dispatcher`. `to_replicas` also has addresses for replicas.

    Only a step that needs replicas has to count again, with a second host sync.
    """

    def __init__(self, dispatcher: Any, to_replicas: Any, max_rank_load: float) -> None:
        self.dispatcher: AllToAllDispatcher = dispatcher
        self.to_replicas: AllToAllDispatcher = to_replicas
        self.to_replicas.traffic = dispatcher.traffic
        self.placement = self.dispatcher.placement
        self.max_rank_load = max_rank_load

    @staticmethod
    def counts_length(placement: ExpertPlacement) -> int:
        """That of `own_counts`, in all."""
        return placement.num_experts + 1

    @eager.uncompiled
    def own_counts(self, routing: Routing, experts: nn.Module, can_replicate: bool) -> tuple[Tensor, Tensor]:
        """This rank's routes to each expert [E], and the state of its own experts [1]."""
        loads = count_slots(routing.expert_ids, self.placement.num_experts)
        trains = zlib.crc32(bytes(each.requires_grad for each in experts.parameters()))
        return loads, loads.new_full((1,), trains if can_replicate else _CANNOT_REPLICATE)

    @eager.uncompiled
    def plan(self, tokens: Tensor, routing: Routing, counts: Counts, sent: ByteCounter) -> Rerouted:
        counts = self.dispatcher.read(tokens, routing, counts, sent)
        routes_by_source = counts.extra[:, -self.placement.num_experts - 1 : -1]
        routes = routes_by_source.sum(0)
        states = set(counts.extra[:, -1].tolist())
        plan = plan_replicas(routes, self._nodes(), self.max_rank_load)
        if plan and _CANNOT_REPLICATE in states:
            warnings.warn(
                "max_rank_load makes no replicas while a rank's experts have a hook, a patch or a wrapper that a "
                "replica would skip. The results are the same, and the load stays uneven.",
                stacklevel=1,
            )
            plan = []
        if not plan:
            return Rerouted(self.dispatcher, routing, counts, None)

        addresses = readdress(routing.expert_ids, plan, routes_by_source, self.placement, self.dispatcher.backend)
        by_chunk = self._replica_routes_by_chunk(addresses, routing)
        if isinstance(self.to_replicas, PiecewiseDispatcher):
            addresses = self.to_replicas.name_routes(addresses, routing.expert_ids)
        routing = Routing(addresses, routing.weights)
        if self.to_replicas.nodes is None and self.dispatcher.nodes is not None:
            self.to_replicas.use_nodes(self.dispatcher.nodes, two_levels=self.dispatcher.relays is not None)
        new_counts = self.to_replicas.count(tokens, routing, bool(counts.needs_grad & NeedsGrad.EXPERTS), *by_chunk)
        return Rerouted(self.to_replicas, routing, new_counts, self._own_part(plan, routes, sent, len(states) > 1))

    def _replica_routes_by_chunk(self, addresses: Tensor, routing: Routing) -> list[Tensor]:
        """For each of several `overlap_chunks`, this rank's routes to the replicas on each rank [EP]."""
        num_chunks = self.dispatcher.options.overlap_chunks
        if num_chunks == 1:
            return []
        slots = self.to_replicas.placement.experts_per_rank
        ranks = (addresses // slots).masked_fill(addresses % slots < self.placement.experts_per_rank, -1)
        return [count_slots(each, self.placement.ep_size) for each, _ in split_tokens(ranks, routing, num_chunks)]

    def for_each_chunk(self, replicas: "Replicas", counts: list[TokenCounts]) -> list["Replicas"]:
        """For `overlap_chunks`. The copies travel with the first, and each has room for only its own routes."""
        placement = self.placement
        extra = counts[0].extra[:, -len(counts) * placement.ep_size :]
        on_replicas = extra.sum(0)[placement.ep_rank :: placement.ep_size].tolist()
        in_all = [int(each.routes[:, placement.rank].sum()) for each in counts]
        arrived: list[tuple[Tensor, ...]] = []
        return [
            eager.replaced(replicas, own_routes=total - moved, replica_routes=moved, arrived=arrived)
            for total, moved in zip(in_all, on_replicas, strict=True)
        ]

    def _nodes(self) -> np.ndarray:
        """The node of each expert-parallel rank."""
        if self.dispatcher.nodes is not None:
            return self.dispatcher.nodes.of_rank[:: self.placement.tp_size]
        return np.zeros(self.placement.ep_size, dtype=int)

    def _own_part(self, plan: list[Replica], routes: np.ndarray, sent: ByteCounter, ranks_differ: bool) -> "Replicas":
        """`routes` [E] are each expert's. Under expert tensor parallelism, a slice goes to the rank with that slice."""
        placement = self.placement
        own = placement.local_experts
        outgoing = sorted((each for each in plan if each.expert in own), key=lambda each: each.rank)
        incoming = [each for each in plan if each.rank == placement.ep_rank]

        def by_rank(ep_ranks: list[int]) -> list[int]:
            ranks = np.array(ep_ranks, dtype=int) * placement.tp_size + placement.tp_rank
            return np.bincount(ranks, minlength=placement.num_ranks).tolist()

        send_counts = by_rank([each.rank for each in outgoing])
        receive_counts = by_rank([each.expert // len(own) for each in incoming])
        return Replicas(
            outgoing=[each.expert - own.start for each in outgoing],
            collective=AllToAll(self.dispatcher.group, send_counts, receive_counts, sent),
            own_routes=int(routes[own].sum()) - sum(each.routes for each in outgoing),
            replica_routes=sum(each.routes for each in incoming),
            always_return_gradients=ranks_differ,
        )


class Replicas(NamedTuple):
    """One rank's part in a plan."""

    outgoing: list[int]  # the local experts that it sends, in the order of their destinations
    collective: AllToAll  # with an expert for a row
    own_routes: int
    replica_routes: int
    always_return_gradients: bool  # because a parameter that is frozen here may train on another rank
    arrived: list[tuple[Tensor, ...]] | None = None  # where the first of several chunks leaves the copies for the rest

    @eager.uncompiled
    def run(
        self,
        op: Op,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: ExpertWeights,
        options: Options,
        num_routes: int | None = None,
    ) -> Tensor:
        """`op`, for `ids` that also name replicas. A rank's own experts work while the copies travel.

        The experts run this from inside their call, since only there does FSDP or `shard` make their parameters whole.
        """
        count = len(experts.weight1)
        most_routes = ids.numel() if num_routes is None else num_routes  # of this chunk
        parameters = {name: tensors for name, tensors in experts._asdict().items() if tensors is not None}
        adapters = options.adapters.tensors() if options.adapters else ()
        kinds = [*parameters.items(), *(("adapter", each) for each in adapters)]
        if not self.arrived:
            copies = _copy([self._as_source(name, tensors, options) for name, tensors in kinds], weights)
            wait = start_transfer([self.collective] * len(copies), *copies)

        own_ids = ids.masked_fill(ids >= count, -1)
        y = op(x, own_ids, weights, experts, options, min(self.own_routes, most_routes))
        received = self.arrived[0] if self.arrived else wait()
        if self.arrived is not None:
            self.arrived[:] = [received]
        if not self.replica_routes:
            return tied(y, *received)  # this rank must still join the collective that returns the gradients

        adapters = received[len(parameters) :]
        replicas = ExpertWeights(**dict(zip(parameters, received, strict=False)))
        # The replicas' gradients are never deferred: all ranks must send them back at the same point of backward.
        options = eager.replaced(
            options,
            into_main_grad=False,
            deferred=None,
            follows_order=False,
            adapters=Adapters.of(*adapters) if adapters else None,
        )
        replica_ids = (ids - count).clamp(min=-1)
        return y + op(x, replica_ids, weights, replicas, options, min(self.replica_routes, most_routes))

    def _as_source(self, name: str, tensors: PerExpert, options: Options) -> "_Source":
        parameters = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        is_matrix = name.startswith("weight")  # only those have gradients that may bypass autograd
        trains = any(each.requires_grad for each in parameters)
        return _Source(
            name,
            tensors,
            parameters if trains else [],
            self.outgoing,
            returns_gradients=trains or self.always_return_gradients,
            into_main_grad=is_matrix and options.into_main_grad,
            deferred=options.deferred if is_matrix else None,
        )


class _Source(NamedTuple):
    """One kind of parameter on its owner, and how the replicas' gradients are added to it."""

    name: str
    tensors: PerExpert
    parameters: list[Tensor]  # the same, as a list of one stacked tensor or of one for each expert. Empty if frozen
    outgoing: list[int]
    returns_gradients: bool
    into_main_grad: bool
    deferred: DeferredWgrad | None

    def copies(self) -> Tensor:
        """[len(outgoing), ...]."""
        if not self.outgoing:
            return self.tensors[0].new_empty(0, *self.tensors[0].shape)
        return torch.stack([self.tensors[expert] for expert in self.outgoing])

    def take(self, of_copies: Tensor) -> list[Tensor | None]:
        """Take the copies' gradients. It returns those for autograd: one for each of `parameters`, or none at all."""
        if not self.parameters:
            return []
        totals: dict[int, Tensor] = {}
        for expert, gradient in zip(self.outgoing, of_copies.to(working_dtype(of_copies.dtype)), strict=True):
            totals[expert] = totals[expert] + gradient if expert in totals else gradient
        if (buffers := main_grads(self.parameters) if self.into_main_grad else None) is not None:
            for expert, total in totals.items():
                buffers[expert].add_(total)
            return self._stand_ins() if self.deferred is None else []  # or else `backward_dw` gives them, later
        gradients = self._as_parameters({expert: total.to(of_copies.dtype) for expert, total in totals.items()})
        if self.deferred is None:
            return gradients
        self.deferred[-1].from_replicas[self.name] = gradients  # the rank's own experts have just left that entry
        return []

    def _stand_ins(self) -> list[Tensor | None]:
        """Autograd makes the stream of DDP's hook wait only for the nodes that give the parameter a gradient."""
        written = {0 if isinstance(self.tensors, Tensor) else expert for expert in self.outgoing}
        return [mark_added([each])[0] if index in written else None for index, each in enumerate(self.parameters)]

    def _as_parameters(self, by_expert: dict[int, Tensor]) -> list[Tensor | None]:
        if not (isinstance(self.tensors, Tensor) and by_expert):
            return [by_expert.get(expert) for expert in range(len(self.parameters))]
        stack = next(iter(by_expert.values())).new_zeros(self.tensors.shape)
        for expert, gradient in by_expert.items():
            stack[expert] = gradient
        return [stack]


def _copy(sources: list[_Source], weights: Tensor) -> tuple[Tensor, ...]:
    """Each source's copies. Their backward leads to the routing `weights` too, as that of every collective does.

    They share one node, since a zero-bubble schedule needs all of the experts' parameters to have the same consumers.
    """
    anchor = weights if weights.requires_grad else weights.new_empty(0).requires_grad_()
    # Delayed matrices stay out of the graph, where hooks would take their gradients for complete.
    parameters = [each for source in sources if source.deferred is None for each in source.parameters]
    return _Copy.apply(sources, anchor, *parameters)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: list[_Source], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.sources = sources
        ctx.set_materialize_grads(False)
        copies = tuple(source.copies() for source in sources)
        frozen = [each for each, source in zip(copies, sources, strict=True) if not source.returns_gradients]
        ctx.mark_non_differentiable(*frozen)
        return copies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("max_rank_load has no second derivative. Unset it.")
        return None, None, *chain(*map(_Source.take, ctx.sources, grads))
