"""The distributed optimizer's flat buffers: each parameter's place in them, to take state out or put it in."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from moekit.checkpoint.model.layout import Rank
from moekit.checkpoint.model.names import EMBEDDING
from moekit.checkpoint.model.placement import Held
from moekit.checkpoint.model.tiled import Tile, Tiled
from moekit.checkpoint.model.view import MASTER, Checkpoint, Optimizer
from moekit.checkpoint.optimizer.groups import Part
from moekit.checkpoint.optimizer.tensors import Pieces
from moekit.io.messages import RunError

_ALIGNMENT = 64  # of a parameter within its bucket
_BUCKET_SIZE = 40_000_000  # Megatron's default, up to 40 data-parallel ranks


class Buffer(NamedTuple):
    dtype: torch.dtype  # of the parameters
    places: list[tuple[Held, int, int]]  # each parameter, its start and its length
    numel: int


def buffers_of(checkpoint: Checkpoint, rank: Rank, part: Part, is_unaligned: bool = False) -> Iterator[Buffer]:
    """One for each virtual stage and dtype. Parameters lie in reverse order, and no padding follows a bucket."""
    shares_embedding = checkpoint.layout.pp > 1 and (checkpoint.is_tied or checkpoint.has_mtp)
    for index, chunk in enumerate(part.chunks):
        bucket_size = _bucket_size(checkpoint) if (rank.pp, index) == (0, 0) else math.inf
        weights = {held: held.cut_from(checkpoint.weights, checkpoint) for held in chunk}
        for dtype in dict.fromkeys(weight.dtype for weight in weights.values()):
            places = []
            bucket = 0
            end = 0
            for held in (held for held in reversed(chunk) if weights[held].dtype == dtype):
                start = end if is_unaligned else end + -(end - bucket) % _ALIGNMENT
                is_alone = shares_embedding and held.name == EMBEDDING  # it has a bucket to itself
                end = start + weights[held].numel
                places.append((held, start, weights[held].numel))
                bucket = end if is_alone or end - bucket >= bucket_size else bucket
            yield Buffer(dtype, places, end)


def take(pieces: Pieces, buffer: Buffer, flats: Mapping[str, Any], is_padded: bool = False) -> None:
    for state, flat in flats.items():
        if state == "numel_unpadded":
            continue
        if flat.shape[0] < buffer.numel or (flat.shape[0] > buffer.numel and not is_padded):
            raise RunError(
                f"A buffer has {flat.shape[0]:,} values, where the model's parameters need {buffer.numel:,}."
            )
        for held, start, length in buffer.places:
            values = flat.narrow(0, start, length)
            if state == "param":
                _check_master(held, values, pieces.weight(held))
            pieces.add(MASTER if state == "param" else state, held, values.reshape(*pieces.weight(held).shape))
    if "param" not in flats:
        raise RunError("A buffer has no master weights, by which to check its order.")


def take_all(pieces: Pieces, rank: Rank, part: Part, saved: dict) -> dict[str, Any]:
    """From one optimizer's entry in distrib_optim.pt. Returns the fields of `Optimizer` that give its form."""
    is_unaligned = "buckets_coalesced" not in saved
    buffers = list(buffers_of(pieces.checkpoint, rank, part, is_unaligned))
    if saved.keys() - {"buckets_coalesced"} != set(range(len(buffers))):
        raise RunError(f"It has the entries {list(saved)}, where {len(buffers)} buffers were expected.")
    keys = {}
    for index, buffer in enumerate(buffers):
        keys[buffer.dtype], flats = next(iter(saved[index].items()))
        take(pieces, buffer, flats, is_padded=is_unaligned)
    return {"buffer_keys": keys, "is_unaligned": is_unaligned}


def put_all(checkpoint: Checkpoint, optimizer: Optimizer, rank: Rank, part: Part) -> dict:
    """The opposite of `take_all`."""
    saved: dict = {} if optimizer.is_unaligned else {"buckets_coalesced": True}
    for index, buffer in enumerate(buffers_of(checkpoint, rank, part, optimizer.is_unaligned)):
        # The buffers of 2023 are padded for their number of data-parallel ranks, and load with any more padding.
        multiple = math.lcm(checkpoint.args.get("data_parallel_size") or 1, 1024) if optimizer.is_unaligned else 1
        flats: dict[str, Any] = {}
        for state, tensors in optimizer.tensors.items():
            rows = [held.cut_from(tensors, checkpoint).reshape(length) for held, _, length in buffer.places]
            tiles = [Tile((place[1],), row.shape, row.load) for place, row in zip(buffer.places, rows, strict=True)]
            size = buffer.numel + -buffer.numel % multiple
            flats["param" if state == MASTER else state] = Tiled((size,), rows[0].dtype, tuple(tiles))
        if not optimizer.is_unaligned:
            flats["numel_unpadded"] = buffer.numel
        saved[index] = {optimizer.buffer_keys.get(buffer.dtype) or _buffer_key(checkpoint, buffer.dtype): flats}
    return saved


def _bucket_size(checkpoint: Checkpoint) -> float:
    args = checkpoint.args
    if not args.get("overlap_grad_reduce") or args.get("overlap_param_gather_with_optimizer_step"):
        return math.inf
    if args.get("ddp_num_buckets") and any(weight.numel % _ALIGNMENT for weight in checkpoint.weights.values()):
        raise RunError("With ddp_num_buckets, the padding in its buffers cannot be worked out.")
    return args.get("ddp_bucket_size") or _BUCKET_SIZE


def _buffer_key(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    if (checkpoint.common.get("checkpoint_version") or 0) >= 3.1:
        return f"param_{dtype}".replace(".", ":")
    return dtype, torch.float32 if checkpoint.args.get("accumulate_allreduce_grads_in_fp32", True) else dtype


def _check_master(held: Held, flat: Tiled, weight: Tiled) -> None:
    """The proof that the order is right: a master weight rounds to its weight. The first and last rows will do."""
    rows = weight.shape[0] if len(weight.shape) > 1 else 1
    for row in {0, rows - 1}:
        expected = (weight.narrow(0, row, 1) if rows > 1 else weight).load().flatten().float()
        found = flat.narrow(0, row * len(expected), len(expected)).load().float()
        if not torch.allclose(found, expected, rtol=torch.finfo(weight.dtype).eps, atol=1e-7, equal_nan=True):
            raise RunError(f"Where the master copy of {held.name} should be, it has other values.")
