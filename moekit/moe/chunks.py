"""Cutting a rank's tokens into chunks. In routed.py's loop over them, one travels while another is computed.

`overlap_chunks` asks for chunks for the sake of that overlap. `max_rows_per_pass` asks for them so that no rank gets
too many rows at once: then all but the last run under torch's checkpointing, and are dispatched again in backward.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from moekit.config import DispatchOptions
from moekit.distributed.collectives import join_backward
from moekit.distributed.traffic import ByteCounter
from moekit.kernels import eager
from moekit.router.router import Routing, at_least_fp32
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.base import Dispatcher, Received, split_tokens
from moekit.token_dispatcher.counts import TokenCounts
from moekit.torch_internals import FORWARD_HOOKS, FORWARD_PRE_HOOKS, assert_async, fsdp_post_forward, fsdp_pre_forward


class ChunkPlan(NamedTuple):
    """How a call's tokens are cut. All ranks of a group have as many chunks."""

    counts: list[Any]  # each chunk's, for `Dispatcher.plan`
    sent: ByteCounter  # likewise
    is_recomputed: bool = False
    offset: int = 0  # of `split_tokens`


class Chunk(NamedTuple):
    """A run of a rank's tokens, as the arguments of `Dispatcher.dispatch`."""

    tokens: Tensor
    routing: Routing
    handle: Any


def plan_chunks(
    dispatcher: Dispatcher, tokens: Tensor, routing: Routing, counts: Any, sent: ByteCounter, options: DispatchOptions
) -> ChunkPlan:
    """The counts of `overlap_chunks` came with the call's. A call with too many rows has a second host sync."""
    max_rows = options.max_rows_per_pass
    if torch.compiler.is_compiling():
        if max_rows:
            eager.refuse_export("max_rows_per_pass")
        return torch.compiler.disable(plan_chunks)(dispatcher, tokens, routing, counts, sent, options)
    if not isinstance(dispatcher, AllToAllDispatcher):  # a rank that is alone, or one under `torch.func`
        num_chunks = -(-len(tokens) // max_rows) if max_rows else 1
        return ChunkPlan([counts] * max(num_chunks, 1), sent, is_recomputed=True)

    counts = dispatcher.read(tokens, routing, counts, sent)
    num_chunks = _fewest_chunks(counts, dispatcher.most_rows(counts), max_rows) if max_rows else 1
    if not max_rows or num_chunks == 1:
        return ChunkPlan(dispatcher.count_exchange.by_chunk(counts) if options.overlap_chunks > 1 else [counts], sent)
    num_chunks = max(num_chunks, options.overlap_chunks)
    placement = dispatcher.placement
    while True:
        offset = placement.rank * num_chunks // placement.num_ranks
        by_chunk = dispatcher.count_chunks(split_tokens(tokens, routing, num_chunks, offset), counts, sent)
        most_rows = max(map(dispatcher.most_rows, by_chunk))
        if most_rows <= max_rows:
            return ChunkPlan(by_chunk, sent, is_recomputed=True, offset=offset)
        num_chunks = -(-num_chunks * most_rows // max_rows)  # the rows were not spread evenly over the tokens


def _fewest_chunks(counts: TokenCounts, most_rows: int, max_rows: int) -> int:
    for_rows = -(-most_rows // max_rows)
    if for_rows <= 1:
        return 1
    # A popular rank's rows also have more routes each, and the experts keep an activation for each route.
    routes = counts.routes.sum(0)
    return max(for_rows, int(np.ceil(routes.max() / max(routes.mean(), max_rows))))


class Recompute:
    """Runs `compute` on a chunk and keeps nothing but the chunk's tokens. Backward dispatches and computes it again."""

    def __init__(self, experts: nn.Module, compute: Callable[..., Tensor]) -> None:
        self.experts = experts
        self.compute = compute
        self.kind = type(experts)  # which a parametrization changes
        self.tensors = _tensors_of(experts)

    def checkpoint(self, received: Received, chunk: Chunk, dispatcher: Dispatcher) -> Tensor:
        """`received` is what `dispatcher` has made of the `chunk`."""
        if not torch.is_grad_enabled():
            return self.compute(*received)
        handle = chunk.handle
        some_rank_trains = handle is not None and bool(handle.counts.needs_grad)
        first_pass = [received]  # which empties the list, so that the rows are not kept
        sums: list[Tensor] = []

        def run(tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            if first_pass:
                rows = self.compute(*first_pass.pop())
                sums.append(_column_sums(rows))
            else:
                # The first dispatch was outside the checkpoint, so the checkpoint must not see what this one saves.
                with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                    again = dispatcher.dispatch(tokens, Routing(expert_ids, weights), handle)()
                rows = self.compute_again(again)
                _check_same(sums[0], _column_sums(rows))
            return _StartRecompute.apply(join_backward(rows, some_rank_trains))

        def contexts() -> tuple[AbstractContextManager, AbstractContextManager]:
            return nullcontext(), self.same_random_state()

        return checkpoint(run, chunk.tokens, *chunk.routing, use_reentrant=False, context_fn=contexts)

    def same_random_state(self) -> AbstractContextManager:
        """For generators that torch's checkpoint does not know. It is made before a chunk, and entered in backward."""
        return nullcontext()

    def compute_again(self, received: Received) -> Tensor:
        """With the parameters of the forward pass, which `functional_call` may since have taken out of the module."""
        now = _tensors_of(self.experts)
        if type(self.experts) is not self.kind or now.keys() != self.tensors.keys():
            raise RuntimeError(
                "max_rows_per_pass cannot recompute experts whose parameters are swapped by a parametrization that "
                "ends before backward, as with PEFT's target_parameters. Unset max_rows_per_pass."
            )
        if all(now[name] is tensor for name, tensor in self.tensors.items()):
            return self.compute(*received)
        caller = nn.ModuleDict({"experts": self.experts})
        vars(caller)["forward"] = self.compute
        tensors = {f"experts.{name}": tensor for name, tensor in self.tensors.items()}
        return torch.func.functional_call(caller, tensors, tuple(received))


class RecomputeBound(Recompute):
    """For a `compute` that holds its weights itself, and so does not depend on what the module has by then."""

    def compute_again(self, received: Received) -> Tensor:
        return self.compute(*received)


def _column_sums(rows: Tensor) -> Tensor:
    return rows.detach().sum(0).float()


def _check_same(first: Tensor, again: Tensor) -> None:
    """A recompute that gives other outputs would give wrong gradients. The host does not wait for this check."""
    differs = (again - first).norm() > 1e-3 * first.norm()
    assert_async(
        ~differs,
        "max_rows_per_pass recomputes the experts in backward, and they now give other outputs. "
        "Keep their hooks, mode, weights and config as they were in forward until backward has run.",
    )


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


class _StartRecompute(torch.autograd.Function):
    """The recompute has collectives, so all ranks must run all of it at the same point of backward.

    A checkpoint recomputes when the first saved tensor is read, and stops at the last that is saved. This is both.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows.new_empty(0))
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise NotImplementedError("max_rows_per_pass has no second derivative. Unset it.")
        _ = ctx.saved_tensors
        return grad


@eager.uncompiled
def as_one_fsdp_call(routed: Callable[..., Tensor], x: Tensor, routing: Routing, experts: Any, *rest: Any) -> Tensor:
    """Calls `routed` with the other arguments, while `fully_shard` has the `experts` gathered once for all chunks.

    Data-parallel ranks differ in their numbers of chunks, so all-gathers for each chunk would not match up. And FSDP
    must not reduce the experts' gradients as soon as they have given their inputs', since those may be deferred.
    """
    module = experts.module
    x, weights = fsdp_pre_forward(module, x, routing.weights)  # which mixed precision casts
    routing = at_least_fp32(Routing(routing.expert_ids, weights))
    y = routed(x, routing, experts._replace(compute=_without_fsdp_hooks(module)), *rest)
    return fsdp_post_forward(module, y)


def _without_fsdp_hooks(module: nn.Module) -> nn.Module:
    """A view that shares the module's parameters and `forward`, and runs all its other hooks."""
    view = object.__new__(type(module))
    vars(view).update(vars(module), forward=module.forward)
    for name in (FORWARD_PRE_HOOKS, FORWARD_HOOKS):
        hooks = getattr(module, name).items()
        vars(view)[name] = {key: partial(_call_hook, hook, module) for key, hook in hooks if not _is_fsdps(hook)}
    return view


def _call_hook(hook: Callable[..., Any], module: nn.Module, view: nn.Module, *arguments: Any) -> Any:
    return hook(module, *arguments)


def _is_fsdps(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")
