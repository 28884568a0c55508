"""The routed experts: dispatch the tokens, compute, and combine the results.

The core layer, Megatron's, transformers' expert parallelism and `shard` all do that through `RoutedExperts`.
R is the number of rows that this rank receives.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.config import Config, DispatchOptions
from moekit.distributed.collectives import tied
from moekit.distributed.placement import ExpertPlacement
from moekit.io.callers import callers
from moekit.kernels import eager
from moekit.kernels.eager import autocast_input, safe_for_selective_checkpointing
from moekit.kernels.experts import wgrad
from moekit.moe.chunks import Chunk, ChunkPlan, Recompute, plan_chunks
from moekit.moe.profiling import stage_range
from moekit.moe.replicas import ReplicaPlanner, Replicas
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.base import Dispatcher, Received, split_tokens
from moekit.token_dispatcher.build import build_dispatcher
from moekit.token_dispatcher.replica_plan import with_replica_slots
from moekit.token_dispatcher.transformed import TransformedDispatcher, tied_under_transforms
from moekit.torch_internals import MODULES, PARAMETERS


class LocalExperts(NamedTuple):
    """This rank's experts, as they are in one call. Outside code may wrap or replace them between calls."""

    module: nn.Module  # has their parameters
    compute: Callable[..., Tensor]  # the fields of `Received` -> [R, H]. Usually the module itself
    can_replicate: bool = False  # whether `compute` takes `run=`, and a copy of the parameters computes the same
    can_defer_wgrad: bool = False  # whether their weight gradients may come after the backward of `compute`
    overlaps_wgrad: bool = False  # `overlap_dispatch_backward_with_experts_wgrad`
    layer: nn.Module | None = None  # the whole layer around `module`, where that is moekit's own
    recompute: type[Recompute] = Recompute  # how to repeat a call of `compute` in backward


class Microbatch(NamedTuple):
    """What `dispatch` hands on to the later stages."""

    dispatcher: Dispatcher
    replicas: Replicas | None
    handle: Any = None  # the dispatcher's
    wgrad_order: int | None = None
    # With several chunks, no token has left before `compute`, which runs the whole loop. It gets these two instead.
    chunks: ChunkPlan | None = None
    overlap_fn: Callable[[], object] | None = None


class RoutedExperts:
    """The experts that `placement` spreads over `group`. It is no module, so it adds no level to parameter names.

    Calling it runs the stages `count`, `dispatch`, `compute` and `combine`. Megatron's schedules call them one by one.
    The ranks must agree on `config`, which transformers' experts do not have.
    """

    def __init__(
        self,
        placement: ExpertPlacement,
        group: ProcessGroup | None,
        options: DispatchOptions,
        config: "Config | None" = None,
        backend: str = "auto",
        counting_group: ProcessGroup | None = None,
    ) -> None:
        build = partial(
            build_dispatcher,
            group=group,
            options=options,
            config=config,
            backend=backend,
            counting_group=counting_group,
        )
        self.options = options
        self.may_cut = bool(options.max_rows_per_pass) or (options.overlap_chunks > 1 and placement.num_ranks > 1)
        self.takes_unrounded = options.moe_ep_invariant_combine and placement.num_ranks > 1  # from the experts
        self.replica_planner: ReplicaPlanner | None = None
        if options.max_rank_load and placement.ep_size > 1:
            self.dispatcher = build(placement, extra_counts=ReplicaPlanner.counts_length(placement))
            by_chunk = options.overlap_chunks * placement.ep_size if options.overlap_chunks > 1 else 0
            to_replicas = build(with_replica_slots(placement), extra_counts=by_chunk, to_replicas=True)
            self.replica_planner = ReplicaPlanner(self.dispatcher, to_replicas, options.max_rank_load)
        else:
            self.dispatcher = build(placement)

    def __call__(
        self, x: Tensor, routing: Routing, experts: LocalExperts, overlap_fn: Callable[[], object] | None = None
    ) -> Tensor:
        """[..., H] -> [..., H]. `overlap_fn` runs while the tokens are in flight."""
        tokens = as_tokens(x)
        routing = self.link_backward(x, routing, experts)
        with safe_for_selective_checkpointing():
            with stage_range("dispatch"):
                counts = self.count(tokens, routing, experts)
                received, batch = self.dispatch(tokens, routing, experts, counts, overlap_fn)
            with stage_range("experts"):
                rows = self.compute(received, batch, experts)
            with stage_range("combine"):
                y = self.combine(rows, batch)
        return y if x.ndim == 2 else y.view(x.shape)

    def count(self, tokens: Tensor, routing: Routing, experts: LocalExperts) -> Tensor | None:
        """Start the ranks' exchange of counts. The result stays on the device."""
        dispatcher = self._for_transforms() if eager.is_transformed() else self.dispatcher
        if dispatcher.group is None:
            return None
        inputs_train = tokens.requires_grad or routing.weights.requires_grad
        experts_train = not inputs_train and torch.is_grad_enabled() and _any_trains(experts.module)
        planner = self.replica_planner
        loads = () if planner is None else planner.own_counts(routing, experts.module, experts.can_replicate)
        return dispatcher.count(tokens, routing, experts_train, *loads)

    def dispatch(
        self,
        tokens: Tensor,  # [T, H]
        routing: Routing,
        experts: LocalExperts,
        counts: Any,
        overlap_fn: Callable[[], object] | None = None,
    ) -> tuple[Received, Microbatch]:
        """Wait for the `counts`, plan any replicas and chunks from them, and send the tokens if they are one chunk."""
        dispatcher = self._for_transforms() if eager.is_transformed() else self.dispatcher
        sent = dispatcher.traffic.counter(experts.module.training)
        replicas = None
        if self.replica_planner is not None:
            dispatcher, routing, counts, replicas = self.replica_planner.plan(tokens, routing, counts, sent)
        if self.may_cut:
            plan = plan_chunks(dispatcher, tokens, routing, counts, sent, self.options)
            if len(plan.counts) > 1:
                batch = Microbatch(dispatcher, replicas, chunks=plan, overlap_fn=overlap_fn)
                return Received(tokens, *routing, num_routes=None), batch
            (counts,) = plan.counts

        handle = dispatcher.plan(tokens, routing, counts, sent)
        arriving = dispatcher.dispatch(tokens, routing, handle)
        wgrad_order = _reserve_wgrad_order(experts) if experts.overlaps_wgrad else None
        if overlap_fn is not None:
            overlap_fn()
        return arriving(), Microbatch(dispatcher, replicas, handle, wgrad_order)

    def compute(self, received: Received, batch: Microbatch, experts: LocalExperts) -> Tensor:
        """The experts' weighted sums [R, H]."""
        if batch.chunks:
            return self._run_chunks(received, batch, batch.chunks, experts)
        compute = experts.compute if batch.replicas is None else partial(experts.compute, run=batch.replicas.run)
        if batch.wgrad_order is None:
            return compute(*received)
        with wgrad.in_order(batch.wgrad_order):
            return compute(*received)

    def combine(self, rows: Tensor, batch: Microbatch) -> Tensor:
        """The experts' `rows` [R, H] -> each token's output [T, H]."""
        return rows if batch.chunks else batch.dispatcher.combine(rows, batch.handle)

    @eager.uncompiled
    def _run_chunks(self, whole: Received, batch: Microbatch, plan: ChunkPlan, experts: LocalExperts) -> Tensor:
        """This rank's own tokens -> their outputs [T, H]. With three chunks:

            network   out 0   out 1       back 0, out 2   back 1      back 2
            experts           compute 0   compute 1       compute 2

        Autograd runs this backwards, with each start and its wait swapped, which gives the same picture. The weight
        gradients of all chunks then fill the last column. Each step waits for all transfers before it starts the next,
        since a communicator runs them in order: a relay's hop within a node must not queue behind a slow one.
        """
        dispatcher = batch.dispatcher
        parts = split_tokens(whole.rows, Routing(whole.expert_ids, whole.weights), len(plan.counts), plan.offset)
        chunks = (
            Chunk(tokens, routing, dispatcher.plan(tokens, routing, counts, plan.sent))
            for (tokens, routing), counts in zip(parts, plan.counts, strict=True)
        )
        first = next(chunks)
        arriving = dispatcher.dispatch(*first)
        wgrad_order = None if plan.is_recomputed else _reserve_wgrad_order(experts)
        if batch.overlap_fn is not None:
            batch.overlap_fn()
        later = list(chunks)
        computes = self._compute_for_each(plan, batch.replicas, experts)
        received = [arriving()]  # a list, so that nothing here keeps a chunk's rows once they are used
        returning = None
        outputs = []
        with wgrad.in_order(wgrad_order):
            for chunk, following, compute in zip([first, *later], [*later, None], computes, strict=True):
                if following:
                    arriving = dispatcher.dispatch(*following)
                if following and plan.is_recomputed:  # the last chunk keeps its activations: backward frees those first
                    rows = experts.recompute(experts.module, compute).checkpoint(received.pop(), chunk, dispatcher)
                else:
                    rows = compute(*received.pop())
                if returning:
                    outputs.append(returning())
                if following:
                    received.append(arriving())
                returning = dispatcher.start_combine(rows, chunk.handle)
                del rows
                if plan.is_recomputed or not following:  # where memory is short, no results wait beside the next chunk
                    outputs.append(returning())
                    returning = None
        return torch.cat(outputs)

    def _compute_for_each(self, plan: ChunkPlan, replicas: Replicas | None, experts: LocalExperts) -> list[Callable]:
        if replicas is None or self.replica_planner is None:
            return [experts.compute] * len(plan.counts)
        if plan.is_recomputed:  # which keeps no copy of an expert either
            return [partial(experts.compute, run=replicas.run)] * len(plan.counts)
        by_chunk = self.replica_planner.for_each_chunk(replicas, plan.counts)
        return [partial(experts.compute, run=each.run) for each in by_chunk]

    def link_backward(self, x: Tensor, routing: Routing, experts: LocalExperts) -> Routing:
        """Make sure that all ranks run the same collectives in backward. No value and no gradient changes.

        `autograd.grad` and `backward(inputs=...)` skip whatever leads to none of their inputs, and ranks may differ.
        Every collective leads to the routing weights, so this links those to the layer's input and parameters.

        A stage of torch's pipelines gets no links to the parameters. There all ranks ask for the same gradients, and a
        zero-bubble schedule would follow those links, and run the layer's backward again for each group of weights.
        """
        if self.dispatcher.group is None or not torch.is_grad_enabled():
            return routing
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.link_backward)(x, routing, experts)
        parameters: list[Tensor] = []
        pipelining = sys.modules.get("torch.distributed.pipelining")
        if not (pipelining and any(callers("forward_one_chunk", pipelining.PipelineStage))):
            parameters += _unmanaged_parameters(experts.layer or experts.module)
            if "parametrizations" in getattr(experts.module, MODULES):
                parameters += _adapted_weights(experts.module)
        tie = tied_under_transforms if eager.is_transformed() else tied
        return Routing(routing.expert_ids, tie(routing.weights, x, *parameters))

    def _for_transforms(self) -> Dispatcher:
        """The dispatcher for `torch.func` and forward-mode AD."""
        dispatcher = self.dispatcher
        options = self.options
        changes_dtype = dispatcher.group is not None and (options.dispatch_dtype or options.moe_ep_invariant_combine)
        if options.max_rows_per_pass or changes_dtype or self.replica_planner:
            raise NotImplementedError(
                "torch.func and forward-mode AD cannot go through max_rows_per_pass, dispatch_dtype or max_rank_load, "
                "or through moe_ep_invariant_combine on several ranks."
            )
        return TransformedDispatcher(dispatcher) if isinstance(dispatcher, AllToAllDispatcher) else dispatcher


def as_tokens(x: Tensor) -> Tensor:
    """[..., H] -> [T, H]. Under autocast it is cast here, so that the network carries 16 bits."""
    return autocast_input(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))[0]


def _reserve_wgrad_order(experts: LocalExperts) -> int | None:
    """Called while a dispatch is in flight, it lets the weight gradients run during that transfer's backward.

    None under a compiler, which makes its own order.
    """
    can_defer = experts.can_defer_wgrad and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return wgrad.reserve_order() if can_defer else None


def _any_trains(experts: nn.Module) -> bool:
    return any(each.requires_grad for each in chain(experts.parameters(), _adapted_weights(experts)))


def _adapted_weights(experts: nn.Module) -> list[Tensor]:
    """PEFT adapts frozen experts through a parametrization, and keeps the adapters' parameters elsewhere."""
    names = getattr(experts, "parametrizations", ())
    if not names or any(each.requires_grad for each in experts.parameters()):
        return []
    return [getattr(experts, name) for name in names]


def _unmanaged_parameters(root: nn.Module) -> list[Tensor]:
    """Leaves out what FSDP or a wrapper like it manages, which takes the gradients as soon as its module is done."""
    modules: list[Any] = [root]
    parameters: list[Any] = []
    for module in modules:
        if module is not None and not _is_torchs_wrapper(module.__class__):
            attributes = module.__dict__
            modules += attributes[MODULES].values()
            parameters += attributes[PARAMETERS].values()
    return [each for each in parameters if each is not None and each.numel() and "__fsdp_param__" not in each.__dict__]


@cache
def _is_torchs_wrapper(kind: type) -> bool:
    return any(base.__module__.startswith("torch.distributed") for base in kind.__mro__)
