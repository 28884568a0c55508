"""The routed experts: dispatch the tokens, compute, and combine the results.

The core layer, Megatron's, transformers' expert parallelism and `shard` all do that through `RoutedExperts`.
R is the number of rows that this rank receives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.config import Config, DispatchOptions
from moekit.distributed.collectives import tied
from moekit.distributed.placement import ExpertPlacement
from moekit.kernels import eager
from moekit.kernels.eager import autocast_input, only_products_saved
from moekit.moe.chunks import Chunk, Recompute, cut_into_chunks
from moekit.moe.profiling import stage_range
from moekit.moe.replicas import ReplicaPlanner, Replicas
from moekit.moe.wgrad_order import reserve_wgrad_order, with_wgrad_order
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.base import Dispatcher, Received
from moekit.token_dispatcher.build import build_dispatcher
from moekit.token_dispatcher.replica_plan import with_replica_slots
from moekit.token_dispatcher.transformed import TransformedDispatcher, tied_under_transforms
from moekit.torch_internals import MODULES, PARAMETERS


class LocalExperts(NamedTuple):
    """This rank's experts, as they are in one call. Outside code may wrap or replace them between calls."""

    module: nn.Module  # has their parameters
    compute: Callable[..., Tensor]  # the fields of `Received` -> [R, H]. Usually the module itself
    can_replicate: bool = False  # whether `compute` takes `run=`, and a copy of the parameters computes the same
    overlaps_wgrad: bool = False  # `overlap_dispatch_backward_with_experts_wgrad`
    layer: nn.Module | None = None  # the whole layer around `module`, where that is moekit's own
    recompute: type[Recompute] = Recompute  # how to repeat a call of `compute` in backward


@dataclass(slots=True)
class Microbatch:
    """What one call's stages hand on to each other."""

    dispatcher: Dispatcher
    handle: Any  # the dispatcher's, for the chunk whose rows are here now
    chunks: list[Chunk]  # empty unless there are several
    outputs: list[Tensor]  # [T of the chunk, H], for the chunks that are finished
    replicas: Replicas | None
    wgrad_order: int | None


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
        self.replica_planner: ReplicaPlanner | None = None
        if options.max_rank_load and placement.ep_size > 1:
            self.dispatcher = build(placement, extra_counts=ReplicaPlanner.counts_length(placement))
            to_replicas = build(with_replica_slots(placement))
            self.replica_planner = ReplicaPlanner(self.dispatcher, to_replicas, options.max_rank_load)
        else:
            self.dispatcher = build(placement)

    def __call__(
        self, x: Tensor, routing: Routing, experts: LocalExperts, overlap_fn: Callable[[], object] | None = None
    ) -> Tensor:
        """[..., H] -> [..., H]. `overlap_fn` runs while the tokens are in flight."""
        tokens = as_tokens(x)
        routing = self.tie(x, routing, experts)
        with only_products_saved():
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
        """Wait for the `counts`, plan any replicas and chunks from them, and send the first chunk."""
        dispatcher = self._for_transforms() if eager.is_transformed() else self.dispatcher
        sent = dispatcher.traffic.counter(experts.module.training)
        replicas = None
        if self.replica_planner is not None:
            dispatcher, routing, counts, replicas = self.replica_planner.plan(tokens, routing, counts, sent)
        chunks: list[Chunk] = []
        if self.options.max_rows_per_pass:
            chunks = cut_into_chunks(dispatcher, Chunk(tokens, routing, counts, sent), self.options.max_rows_per_pass)
            tokens, routing, counts, _ = chunks[0]
            chunks = chunks if len(chunks) > 1 else []

        handle = dispatcher.plan(tokens, routing, counts, sent)
        pending = dispatcher.dispatch(tokens, routing, handle)
        # With chunks, one's gradients already travel while the next is computed.
        wgrad_order = reserve_wgrad_order(experts.module, tokens) if experts.overlaps_wgrad and not chunks else None
        if overlap_fn is not None:
            overlap_fn()
        return pending(), Microbatch(dispatcher, handle, chunks, [], replicas, wgrad_order)

    def compute(self, received: Received, batch: Microbatch, experts: LocalExperts) -> Tensor:
        """The experts' weighted sums [R, H] for the last chunk. Any earlier chunks are finished on the way."""
        compute = experts.compute if batch.replicas is None else partial(experts.compute, run=batch.replicas.run)
        if batch.chunks:
            received = self._run_earlier_chunks(received, batch, experts.recompute(experts.module, compute))
        if batch.wgrad_order is None:
            return compute(*received)
        with with_wgrad_order(experts.module, batch.wgrad_order):
            return compute(*received)

    def _run_earlier_chunks(self, received: Received, batch: Microbatch, recompute: Recompute) -> Received:
        """Each chunk travels while the one before it is computed. Returns the rows of the last.

        Only the last chunk keeps its activations, and backward frees those first. The others are recomputed.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run_earlier_chunks)(received, batch, recompute)
        dispatcher = batch.dispatcher
        while len(batch.chunks) > 1:
            chunk = batch.chunks.pop(0)
            following = batch.chunks[0]
            next_handle = dispatcher.plan(*following)
            pending = dispatcher.dispatch(following.tokens, following.routing, next_handle)
            rows = recompute.checkpoint(received, chunk, partial(dispatcher.dispatch, handle=batch.handle))
            batch.outputs.append(dispatcher.combine(rows, batch.handle))
            del rows
            batch.handle = next_handle
            received = pending()
        batch.chunks.clear()
        return received

    def combine(self, rows: Tensor, batch: Microbatch) -> Tensor:
        """The last chunk's `rows` [R, H] -> the outputs of all tokens [T, H]."""
        y = batch.dispatcher.combine(rows, batch.handle)
        if batch.outputs:
            y = torch.cat([*batch.outputs, y])
            batch.outputs.clear()
        return y

    def tie(self, x: Tensor, routing: Routing, experts: LocalExperts) -> Routing:
        """Make sure that all ranks run the same collectives in backward. No value and no gradient changes.

        `autograd.grad` and `backward(inputs=...)` skip whatever leads to none of their inputs, and ranks may differ.
        Every collective leads to the routing weights, so this links those to the layer's input and parameters.
        """
        if self.dispatcher.group is None or not torch.is_grad_enabled():
            return routing
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.tie)(x, routing, experts)
        parameters = _unmanaged_parameters(experts.layer or experts.module)
        if "parametrizations" in getattr(experts.module, MODULES):
            parameters += _adapted_weights(experts.module)
        tie = tied_under_transforms if eager.is_transformed() else tied
        return Routing(routing.expert_ids, tie(routing.weights, x, *parameters))

    def _for_transforms(self) -> Dispatcher:
        """The dispatcher for `torch.func` and forward-mode AD."""
        dispatcher = self.dispatcher
        quantises = dispatcher.group is not None and self.options.dispatch_dtype
        if self.options.max_rows_per_pass or quantises or self.replica_planner:
            raise NotImplementedError(
                "torch.func and forward-mode AD cannot go through max_rows_per_pass, dispatch_dtype or max_rank_load."
            )
        return TransformedDispatcher(dispatcher) if isinstance(dispatcher, AllToAllDispatcher) else dispatcher


def as_tokens(x: Tensor) -> Tensor:
    """[..., H] -> [T, H]. Under autocast it is cast here, so that the network carries 16 bits."""
    return autocast_input(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))[0]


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
