"""Tensor and sequence parallelism. Activations are plain tensors, and DTensor moves them where split work starts and
ends. Between those places each rank has all of them, or under sequence parallelism a run of each sequence."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from moekit.distributed.initialization import draw_seed, reseed
from moekit.moe.shares import all_shares, my_share, sharded
from moekit.sharding.parameters import Slot, my_box, slots_of, summing_gradients, wrap
from moekit.sharding.plan import Plan
from moekit.sharding.policies import Split


class TensorParallel:
    def __init__(self, mesh: DeviceMesh, by_sequence: bool) -> None:
        self.mesh = mesh
        self.size = mesh.size()
        self.rank = mesh.get_local_rank()
        self.by_sequence = by_sequence and self.size > 1
        self.length = 0  # of the sequences now in the model. Their runs are padded to one length
        self._between_layers = [Shard(1) if self.by_sequence else Replicate()]

    def run_length(self, length: int) -> int:
        return -(-length // self.size) if self.by_sequence else length

    # Opposites, side by side: what one does in forward the other does in backward.

    def enter(self, x: Tensor) -> Tensor:
        """All of the input, for work of which each rank does a part."""
        return self._unpadded(summing_gradients(DTensor.from_local(x, self.mesh, self._between_layers)))

    def leave(self, y: Tensor) -> Tensor:
        """The sum of the ranks' parts."""
        parts = DTensor.from_local(self._padded(y), self.mesh, [Partial()])
        return parts.redistribute(placements=self._between_layers).to_local()

    def gather(self, x: Tensor) -> Tensor:
        """Under sequence parallelism: all of the input, for work that every rank repeats."""
        return self._unpadded(all_shares(x, self.mesh, x.shape[1] * self.size, dim=1))

    def scatter(self, y: Tensor) -> Tensor:
        return my_share(self._padded(y), self.mesh, dim=1)

    def _padded(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, -self.length % self.size)) if self.by_sequence and self.length % self.size else x

    def _unpadded(self, x: Tensor) -> Tensor:
        return x[:, : self.length].contiguous() if self.by_sequence and self.length % self.size else x


def split_dims(plan: Plan) -> dict[Slot, int]:
    """The dimension along which `tp` splits a parameter. A row's bias stays whole, and is added after the sum."""
    columns = [module.get_submodule(path) for module, split in plan.splits.items() for path in split.columns]
    by_output = [each for each in (*columns, plan.embedding, plan.lm_head) if each is not None]
    return {slot: 0 for module in by_output for slot in slots_of(module)} | {(row, "weight"): 1 for row in _rows(plan)}


def partial_gradients(plan: Plan, tp: TensorParallel) -> set[Slot]:
    """The parameters that every `tp` rank holds whole, but applies only to its own tokens or heads."""
    if tp.by_sequence:
        inside = {slot for layer in plan.layers for slot in slots_of(layer)}
        inside -= {slot for each in plan.sparse for slot in slots_of(each.block)}
    else:
        inside = {slot for module in plan.splits for slot in slots_of(module)} - {(row, "bias") for row in _rows(plan)}
    return inside - split_dims(plan).keys() if tp.size > 1 else set()


def _rows(plan: Plan) -> list[Any]:
    return [module.get_submodule(path) for module, split in plan.splits.items() for path in split.rows]


def split_modules(plan: Plan, tp: TensorParallel) -> None:
    """Make the modules work with their shares of the parameters, which `distribute` has given them."""
    for module, split in plan.splits.items():
        for name in split.divide:
            setattr(module, name, getattr(module, name) // tp.size)
        wrap(module, partial(_run_split, tp, split))
        for linear in map(module.get_submodule, (*split.columns, *split.rows)):
            linear.__class__ = SplitLinear
    for row in _rows(plan):
        row.summing = tp

    words = my_box(plan.embedding.weight)[0]
    padding = plan.embedding.padding_idx
    plan.embedding.padding_idx = padding - words.start if padding in range(words.start, words.stop) else None
    wrap(plan.embedding, partial(_run_embedding, tp.mesh, words))
    if plan.lm_head is not None:
        wrap(plan.lm_head, partial(_run_head, tp.mesh, plan.lm_head.out_features))

    if tp.by_sequence:
        for each in plan.sparse:
            wrap(each.block, partial(_run_on_whole_sequences, tp))
        plan.last[0].register_forward_pre_hook(lambda _, args: (tp.gather(args[0]), *args[1:]))


def with_input(change: Callable[[Any], Any], args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A call's arguments with the first one changed, which transformers also passes as `hidden_states`."""
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}


def _run_split(tp: TensorParallel, split: Split, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = with_input(tp.enter, args, kwargs)
    batch = len(args[0] if args else kwargs["hidden_states"])
    mine = {name: kwargs[name].unflatten(0, (batch, tp.size, -1))[:, tp.rank].flatten(0, 1) for name in split.per_head}
    return forward(*args, **kwargs | mine)


class SplitLinear(nn.Linear):
    """A class, since a compiled graph serves every layer only if none has a forward method of its own."""

    summing: TensorParallel | None = None  # for a row

    def forward(self, x: Tensor) -> Tensor:
        """The bias comes last: a row's must be added once, and Inductor overlaps a collective only with a bare GEMM."""
        y = F.linear(x, self.weight)
        y = y if self.summing is None else self.summing.leave(y)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def _run_embedding(mesh: DeviceMesh, words: slice, forward: Callable, ids: Tensor) -> Tensor:
    elsewhere = (ids < words.start) | (ids >= words.stop)
    rows = forward((ids - words.start).masked_fill(elsewhere, 0)).masked_fill(elsewhere[..., None], 0)
    return DTensor.from_local(rows, mesh, [Partial()]).full_tensor()


def _run_head(mesh: DeviceMesh, vocabulary: int, forward: Callable, x: Tensor) -> DTensor:
    """The logits stay split, and `loss_parallel` takes their cross-entropy. Uneven shares need no padding."""
    logits = forward(summing_gradients(DTensor.from_local(x, mesh, [Replicate()])))
    return sharded(logits, mesh, vocabulary, logits.ndim - 1)


def _run_on_whole_sequences(tp: TensorParallel, forward: Callable, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """So that an MoE block's losses and capacity are those of one process. It gets a copy, as it may jitter that."""
    y = tp.scatter(forward(tp.gather(x).clone()))
    return y if residual is None else y + residual


def separate_dropout(plan: Plan, config: object, tp: TensorParallel, device: torch.device) -> None:
    for module, split in plan.splits.items():
        if tp.by_sequence or (split.dropout and getattr(config, split.dropout)):
            _OwnStream(module, split, tp, device)


class _OwnStream:
    """All `tp` ranks draw from one random stream, as they must for what they all hold. This gives each its own within
    a split module: up to the rows, or under sequence parallelism to the end."""

    def __init__(self, module: nn.Module, split: Split, tp: TensorParallel, device: torch.device) -> None:
        self.rank = tp.rank
        self.device = device
        self.common = 0
        wrap(module, self._run)
        if not tp.by_sequence:
            for row in map(module.get_submodule, split.rows):
                row.register_forward_pre_hook(torch.compiler.disable(self._rejoin))

    def _run(self, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self.common = draw_seed()
        reseed(self.common + 2 + self.rank, self.device)
        output = forward(*args, **kwargs)
        reseed(self.common + 1, self.device)
        return output

    def _rejoin(self, *_: object) -> None:
        reseed(self.common, self.device)
