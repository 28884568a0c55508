"""The global batch that every rank passes: its checks, and this rank's rows of it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moekit.sharding.layout import Layout

Batch = dict[str, Any]
IGNORED = -100  # the label that transformers' losses skip

# Each rank would have only its own layers and heads of these.
_REFUSED = ("output_attentions", "output_hidden_states", "use_cache", "cache", "past_key_values")


def checked(batch: Mapping[str, Any], device: torch.device) -> Batch:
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
    return {name: value for name, value in moved.items() if value is not None}


def check_vocabulary(batch: Batch, size: int, names: tuple[str, ...]) -> None:
    """Once the vocabulary is split, an id beyond it is every rank's to ignore, and nothing would fail."""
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


def take_rows(batch: Batch, start: int, count: int) -> Batch:
    """A tensor with one row, such as `position_ids`, serves all."""
    rows = count_rows(batch)
    is_split = {name: isinstance(value, Tensor) and value.shape[:1] == (rows,) for name, value in batch.items()}
    return {name: value[start : start + count] if is_split[name] else value for name, value in batch.items()}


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
