"""A rehearsal's checkpoints: it keeps what it writes apart from a GPU job's files, and can load that job's checkpoint.

A rehearsal marks each of its output folders, and each checkpoint before it writes any of it. A checkpoint has its own
mark because it may be moved, and because a job that knows nothing of moekit may later save beside it.
"""

import os
import socket
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor
from torch import nn

from moekit.checkpoint.files import dcp
from moekit.checkpoint.model.names import name_of
from moekit.megatron.checkpoints import CHECKPOINT_NAME, REHEARSAL, is_in_object_store, refuse_on_gpu

_OF_A_CHECKPOINT = ("mp_rank_*", "*.distcp", dcp.INDEX, "metadata.json", "common.pt")
_TRACKERS = ("latest_*",)
_LOGS = ("progress.txt", "moekit-routing*.jsonl", "events.out.tfevents.*")
_ORDER_PARAMETERS = ("transformer_impl", "moe_grouped_gemm")


class Claims:
    """The folders of one rehearsal."""

    def __init__(self) -> None:
        self._own: set[Path] = set()  # one that Megatron is deleting may have lost its mark already

    def claim_output(self, folder: str, is_recursive: bool = False) -> None:
        """For checkpoints or logs. `is_recursive` is for one that Megatron cleans up at any depth."""
        path = _local(folder)
        self._check_checkpoints(path, is_recursive)
        # A tracker beside checkpoints that are all marked is a rehearsal's too, as after `moekit checkpoint convert`.
        of_a_job = _LOGS if _checkpoints(path) else _TRACKERS + _LOGS
        if (file := _first(path, of_a_job)) and not REHEARSAL.is_on(path):
            raise _foreign(path, file)
        REHEARSAL.put_on(path)

    def claim_checkpoint(self, folder: str | Path) -> None:
        path = _local(folder)
        if CHECKPOINT_NAME.fullmatch(path.name):
            self._check_checkpoints(path.parent)
        if (file := _first(path, _OF_A_CHECKPOINT)) and not REHEARSAL.is_on(path):
            raise _foreign(path, file)
        self.mark_checkpoint(path)

    def mark_checkpoint(self, folder: Path) -> None:
        REHEARSAL.put_on(folder)
        self._own.add(folder.absolute())

    def _check_checkpoints(self, root: Path, is_recursive: bool = False) -> None:
        for checkpoint in _checkpoints(root, is_recursive):
            if checkpoint.absolute() not in self._own and not REHEARSAL.is_on(checkpoint):
                raise _foreign(root, checkpoint)
            self._own.add(checkpoint.absolute())


def take_over_output(folder: str) -> None:
    """For a GPU job. A rehearsal that has left no checkpoint there loses its claim."""
    path = Path(folder)
    for checkpoint in _checkpoints(path):
        refuse_on_gpu(checkpoint)
    if REHEARSAL.is_on(path):
        REHEARSAL.path(path).unlink(missing_ok=True)


def _checkpoints(root: Path, is_recursive: bool = False) -> list[Path]:
    patterns = ("**/iter_*",) if is_recursive else ("iter_*", "release", "non_persistent/**/iter_*")
    return [each for pattern in patterns for each in sorted(root.glob(pattern)) if _first(each, _OF_A_CHECKPOINT)]


def _first(folder: Path, patterns: tuple[str, ...]) -> Path | None:
    """But for this process's own TensorBoard file, which a tool's loop may open before the folder is claimed."""
    own = f".{socket.gethostname()}.{os.getpid()}."
    return next((path for pattern in patterns for path in folder.glob(pattern) if own not in path.name), None)


def _local(folder: str | Path) -> Path:
    if is_in_object_store(folder):
        raise ValueError(f"There is no GPU, and a rehearsal cannot tell whose {folder} is. Give it a local folder.")
    return Path(folder)


def _foreign(folder: Path, found: Path) -> ValueError:
    return ValueError(
        f"There is no GPU, so this is a rehearsal, and it does not write to {folder}, where another job has saved "
        f"{found.relative_to(folder)}. If this node should have a GPU, see why torch finds none. "
        "To rehearse, name a new folder for the output. It may still load from the old one."
    )


def rename_to_local_keys(stored: dict[str, Any], model: nn.Module) -> None:
    """Give a state dict of the `torch` format the model's own names, in place."""
    spellings = {name_of(key): key for key in model.state_dict()}
    for key in list(stored):
        stored[spellings.get(name_of(key), key)] = stored.pop(key)


def fit_request(request: dict[str, Any], folder: str | Path) -> None:
    """Change what a distributed load asks for, in place, where the checkpoint was saved without Transformer Engine.

    It then lacks some of the empty `_extra_state` entries. The local spec also has other keys for some norms. Those
    are followed only in a rehearsal's own checkpoint: any other must fail here as it would on a GPU.
    """
    if not Path(folder, dcp.INDEX).is_file():
        return
    stored = dcp.stored_keys(Path(folder))
    spellings = {name_of(key): key for key in stored} if REHEARSAL.is_on(Path(folder)) else {}

    def fit(entry: Any) -> Any:
        if isinstance(entry, ShardedObject) and entry.key.endswith("_extra_state") and entry.unique_key not in stored:
            return LocalNonpersistentObject(entry.data)
        if isinstance(entry, ShardedTensor) and entry.key not in stored:
            entry.key = spellings.get(name_of(entry.key), entry.key)
        return entry

    dict_list_map_inplace(fit, request)


def replace_gpu_generators(state: dict[str, Any]) -> None:
    """The CPU's generator stands for the GPU's, and cannot take its state."""

    def for_cpu(saved: torch.Tensor) -> torch.Tensor:
        if saved.shape == torch.get_rng_state().shape:
            return saved
        return torch.Generator().manual_seed(hash(tuple(saved.tolist())) % 2**63).get_state()

    by_rank = state.get("rng_state")
    for own in by_rank if isinstance(by_rank, list) else ():
        own["cuda_rng_state"] = for_cpu(own["cuda_rng_state"])
        own["rng_tracker_states"] = {name: for_cpu(each) for name, each in own["rng_tracker_states"].items()}


def would_scramble_optimizer(saved: Any, args: Any) -> bool:
    """Whether the checkpoint's optimizer state goes by an order of parameters that this model does not have."""
    settings = vars(saved)
    in_buckets = settings.get("use_distributed_optimizer") and not settings.get("dist_ckpt_optim_fully_reshardable")
    goes_by_order = in_buckets or settings.get("ckpt_format") == "torch"
    return bool(goes_by_order) and any(
        name in settings and settings[name] != vars(args)[name] for name in _ORDER_PARAMETERS
    )
