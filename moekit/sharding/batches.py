"""The global batch that every rank passes: its checks, this rank's rows of it, and the whole output for them all."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moekit.moe.shares import all_shares
from moekit.router.replay import Tape
from moekit.sharding.layout import Layout
from moekit.sharding.plan import Plan
from moekit.torch_internals import tree_map_only

Batch = dict[str, Any]
IGNORED = -100  # the label that transformers' losses skip

# Each rank would have only its own layers and heads of these.
_REFUSED = ("output_attentions", "output_hidden_states", "use_cache", "cache", "past_key_values")


def checked(batch: Mapping[str, Any], plan: Plan, device: torch.device) -> Batch:
    """On the device. Any error is raised on all ranks, since they are first shown to have one batch."""
    if not isinstance(batch, Mapping):
        raise ValueError(f"A batch is a dictionary of the model's keyword arguments, not a {type(batch).__name__}.")
    moved = {name: each.to(device) if isinstance(each, Tensor) else each for name, each in batch.items()}
    _check_agreement(moved, device)
    rows = count_rows(moved)
    for name, value in moved.items():
        if name in _REFUSED and value is not None and value is not False:
            raise ValueError(f"A sharded model takes no {name}. Export it with save_pretrained for that.")
        if isinstance(value, list | tuple) or (hasattr(value, "__array__") and not isinstance(value, Tensor)):
            raise ValueError(f"{name} is a {type(value).__name__}, and only tensors can be split into micro-batches.")
        if isinstance(value, Tensor) and value.ndim and len(value) not in (1, rows):
            raise ValueError(f"{name} is {list(value.shape)}, but the batch has {rows} rows.")
    moved = {name: value for name, value in moved.items() if value is not None}
    if plan.embedding is not None:
        _check_vocabulary(moved, plan)
    return moved


def _check_vocabulary(batch: Batch, plan: Plan) -> None:
    """Once the vocabulary is split, an id beyond it is every rank's to ignore, and nothing would fail."""
    size = plan.embedding.num_embeddings
    names = ("input_ids",) if plan.lm_head is None else ("input_ids", "labels", "shift_labels")
    for name in filter(batch.__contains__, names):
        ids = batch[name]
        if len(outside := ids[((ids < 0) | (ids >= size)) & ((ids != IGNORED) | (name == "input_ids"))]):
            raise ValueError(f"{name} holds {int(outside[0])}, but the vocabulary has the ids 0 to {size - 1}.")


def main_input(batch: Batch) -> Tensor:
    named = (batch.get("input_ids"), batch.get("inputs_embeds"))
    for value in (*named, *batch.values()):
        if isinstance(value, Tensor) and value.ndim and value.numel():
            return value
    raise ValueError(f"The batch has no tensor with any rows. It holds {list(batch)}.")


def count_rows(batch: Batch) -> int:
    return len(main_input(batch))


def take_rows(batch: Batch, part: range) -> Batch:
    """A tensor with one row, such as `position_ids`, serves all."""
    rows = count_rows(batch)
    is_split = {name: isinstance(value, Tensor) and value.shape[:1] == (rows,) for name, value in batch.items()}
    return {name: value[part.start : part.stop] if is_split[name] else value for name, value in batch.items()}


def my_microbatches(batch: Batch, count: int, layout: Layout) -> list[range]:
    """The batch is cut into `count` runs of rows, and each of those over the ranks of `dp` and `ep`."""
    rows = count_rows(batch)
    ranks = layout.data.size()
    if type(count) is not int or count < 1:
        raise ValueError(f"num_microbatches must be a positive integer, but is {count!r}.")
    if rows % (count * ranks):
        raise ValueError(f"The batch's {rows} rows must divide by num_microbatches · dp · ep = {count} · {ranks}.")
    size = rows // (count * ranks)
    starts = range(layout.data.get_local_rank() * size, rows, ranks * size)
    return [range(start, start + size) for start in starts]


def _check_agreement(batch: Batch, device: torch.device) -> None:
    """By the tensors' shapes, and the values of all but the floats, which machines may round differently."""
    digest = torch.zeros((), dtype=torch.int64, device=device)
    for value in batch.values():
        if isinstance(value, Tensor):
            digest += hash(tuple(value.shape)) % 2**40
            if not value.is_floating_point():
                digest += (value.flatten() * torch.arange(1, value.numel() + 1, device=device)).sum()
    extremes = torch.stack([digest, -digest])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes.sum() != 0:
        raise ValueError(
            "The ranks passed different batches. Every rank passes the whole batch, and takes its own rows from it: "
            "seed the data loaders alike, and use no DistributedSampler."
        )


def whole_over_tp(output: Any) -> Any:
    return tree_map_only(DTensor, DTensor.full_tensor, output)


def whole_over_data(output: Any, mesh: DeviceMesh, my_rows: int, all_rows: int) -> Any:
    return tree_map_only(Tensor, lambda each: all_shares(each[:my_rows], mesh, all_rows) if each.ndim else each, output)


def from_last_stage(output: Any, mesh: DeviceMesh, device: torch.device) -> Any:
    """The other stages pass None. Only the output's form is pickled, and its tensors go as they are."""
    if mesh.size() == 1:
        return output
    source: dict[str, Any] = {"group": mesh.get_group(), "group_src": mesh.size() - 1}
    form = [tree_map_only(Tensor, lambda each: each.to("meta"), output)]
    dist.broadcast_object_list(form, **source)

    def broadcast(tensor: Tensor) -> Tensor:
        tensor = tensor.new_empty(tensor.shape, device=device) if tensor.is_meta else tensor.contiguous()
        dist.broadcast(tensor, **source)
        return tensor

    return tree_map_only(Tensor, broadcast, form[0] if output is None else output)


@contextmanager
def own_routes(tapes: list[Tape], shape: torch.Size, parts: list[range], number: int) -> Iterator[None]:
    """In here, recording and replay cover the rows `parts[number]` of a batch whose `shape` is [rows, length]."""
    with ExitStack() as stack:
        for tape in tapes:
            if tape.playing is not None:
                stack.callback(setattr, tape, "playing", tape.playing)
                tape.playing = _own_ids(tape.playing, shape, parts, number)
            if tape.recording is not None and number:
                stack.enter_context(_stacking(tape, tape.recording, number))
        yield


def _own_ids(ids: Tensor, shape: torch.Size, parts: list[range], number: int) -> Tensor:
    """Out of the whole batch's, or this rank's [M, T, k]. Others are taken as one call's, which the router checks."""
    rows = parts[number]
    length = shape[1:].numel()
    if ids.shape[:-1].numel() == shape.numel():
        return ids.reshape(shape[0], length, ids.shape[-1])[rows.start : rows.stop].flatten(0, 1)
    return ids[number] if ids.shape[:-1] == (len(parts), len(rows) * length) else ids


@contextmanager
def _stacking(tape: Tape, recording: dict[str, Tensor], number: int) -> Iterator[None]:
    """The first micro-batch has left [T, k] in `recording`, and the later ones make that [M, T, k]."""
    own: dict[str, Tensor] = {}
    tape.recording = own
    try:
        yield
    finally:
        tape.recording = recording
    for name, ids in own.items():
        earlier = recording[name].reshape(number, *ids.shape)
        recording[name] = torch.cat([earlier, ids[None]])
