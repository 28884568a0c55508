"""The weights in Megatron's two checkpoint formats, read in any layout and without running code from the files."""

import os
import pickle
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, Protocol

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, LoadPlan, ReadItem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list


class Stored(Protocol):
    keys: set[str]  # of the model's weights

    def read(self, shard: ShardedTensor, pieces: int) -> Tensor:
        """The values of `shard`, one of the `pieces` of a parameter: a gated weight has two.

        Rows that only this model pads its vocabulary with are zero.
        """


def open_checkpoint(path: str | os.PathLike[str]) -> Stored:
    folder = Path(path)
    if (tracker := folder / "latest_checkpointed_iteration.txt").is_file():
        latest = tracker.read_text().strip()
        folder /= f"iter_{int(latest):07d}" if latest.isdigit() else latest
    if (folder / ".metadata").is_file():
        return _TorchDist(folder)
    if files := sorted(folder.glob("mp_rank_*/model_optim_rng.pt")):
        return _PerRank(files)
    raise ValueError(f"{folder} is no Megatron checkpoint: it has no .metadata and no mp_rank_*/model_optim_rng.pt.")


def _check_shape(shard: ShardedTensor, shape: torch.Size) -> None:
    skip = shard.prepend_axis_num + 1 if shard.allow_shape_mismatch else 0  # vocabularies are padded by layout
    if tuple(shape[skip:]) != tuple(shard.global_shape[skip:]):
        raise ValueError(
            f"{shard.key} is {list(shape)} in the checkpoint, but {list(shard.global_shape)} in the model."
        )


class _TorchDist:
    def __init__(self, folder: Path) -> None:
        with (folder / ".metadata").open("rb") as file:
            try:
                metadata = _IndexUnpickler(file).load()
            except Exception as error:
                raise ValueError(f"Cannot read {file.name}, which may be damaged: {error}") from error
        self.reader = FileSystemReader(folder)
        self.reader.set_up_storage_reader(metadata, is_coordinator=True)
        self.index = metadata.state_dict_metadata
        tensors = (key for key, entry in self.index.items() if isinstance(entry, TensorStorageMetadata))
        self.keys = {key for key in tensors if not re.search(r"(^|\.)optimizer\.|_extra_state", key)}

    def read(self, shard: ShardedTensor, pieces: int) -> Tensor:
        _check_shape(shard, self.index[shard.key].size)
        values = torch.zeros((1,) * shard.prepend_axis_num + tuple(shard.local_shape), dtype=shard.dtype, device="cpu")
        wanted = ChunkStorageMetadata(torch.Size(shard.global_offset), values.shape)
        plan = LoadPlan(create_read_items_for_chunk_list(shard.key, self.index[shard.key], [wanted]))
        self.reader.read_data(plan, _Into(values)).wait()
        return values.view(shard.local_shape)


class _Into(DefaultLoadPlanner):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return self.transform_tensor(read_item, self.tensor)


class _IndexUnpickler(pickle.Unpickler):
    """Builds the few classes that say where tensors are. Whatever else the file names is neither imported nor run."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if name in _INDEX_CLASSES.get(module, ()) else _Ignored


class _Ignored(dict):
    def __init__(self, *args: Any) -> None:
        pass

    __setstate__ = __init__


_INDEX_CLASSES = {
    "collections": ("OrderedDict",),
    "torch": ("Size",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorStorageMetadata",
    ),
}

# The `torch` format has the modules' own names, and the `torch_dist` keys by which shards are asked for have these.
_RENAMED = {
    ".input_layernorm.": ".self_attention.linear_qkv.layer_norm_",
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
    ".mtp_model_layer.": ".transformer_layer.",
}
_LAYER = re.compile(r"^((?:de|en)coder\.layers\.)(\d+)")
_EMBEDDING, _OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"


class _PerRank:
    """The `torch` format: a file for each tensor-parallel rank of each stage. Only what is read leaves the disk."""

    def __init__(self, files: list[Path]) -> None:
        stages: dict[str, list[dict]] = defaultdict(list)
        for file in files:
            stages[file.parent.name.removeprefix("mp_rank_").partition("_")[2]].append(_load(file))
        self.shards: dict[str, list[Tensor]] = {}
        count = 0  # of the layers so far: each stage numbers its own from 0
        chunks = [name for name in stages[min(stages)][0] if re.fullmatch(r"model\d*", name)]
        for chunk in sorted(chunks, key=lambda name: (len(name), name)):
            for ranks in stages.values():
                count += self._add([rank[chunk] for rank in ranks], count)
        output, embedding = (self.shards.get(key) for key in (_OUTPUT, _EMBEDDING))
        is_tied = output and embedding and all(map(torch.equal, output, embedding))  # the last stage's copy
        self.keys = set(self.shards) - ({_OUTPUT} if is_tied else set())

    def _add(self, ranks: list[dict], first_layer: int) -> int:
        """Returns the number of layers in this stage."""
        if "language_model" in ranks[0]:
            raise ValueError("The checkpoint is of a legacy Megatron-LM model. Convert it to Megatron-Core first.")
        for name, value in ranks[0].items():
            if isinstance(value, Tensor) and "_extra_state" not in name:
                key = _LAYER.sub(lambda match: f"{match[1]}{first_layer + int(match[2])}", name)
                for old, new in _RENAMED.items():
                    key = key.replace(old, new)
                self.shards.setdefault(key, [rank[name] for rank in ranks])
        return len({match[2] for match in map(_LAYER.match, ranks[0]) if match})

    def read(self, shard: ShardedTensor, pieces: int) -> Tensor:
        whole, *others = parts = self.shards[shard.key]
        unequal = [dim for dim, size in enumerate(whole.shape) if (size,) != tuple(shard.global_shape[dim : dim + 1])]
        if others and (unequal or shard.allow_shape_mismatch):
            dim = 0 if shard.allow_shape_mismatch else unequal[0]
            whole = torch.cat([part.unflatten(dim, (pieces, -1)) for part in parts], dim + 1).flatten(dim, dim + 1)
        _check_shape(shard, whole.shape)
        spans = zip(shard.global_offset, shard.local_shape, strict=True)
        found = whole[tuple(slice(start, start + size) for start, size in spans)]
        values = found.new_zeros(shard.local_shape)
        values[: len(found)] = found
        return values


def _load(file: Path) -> dict:
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise ValueError(
            f"Cannot read {file} as plain data. If you trust it, allow the classes that it holds with "
            f"torch.serialization.add_safe_globals. {type(error).__name__}: {error}"
        ) from error
