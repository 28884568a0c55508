"""A rank's experts [E_local, ...] as its part of one DTensor [E, ...], and back.

FSDP2 may have sharded a rank's experts further. Its mesh then gives the DTensor's further dimensions.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

_DIMENSION = "ep_group"  # the name of the mesh's first


def as_whole(own: Tensor, group: ProcessGroup) -> Tensor:
    """All ranks' tensors one after another, on the memory of `own`. It runs no collective."""
    if is_whole(own):
        return own
    own = own if own.ndim else own[None]
    local, placements = (own.to_local(), own.placements) if isinstance(own, DTensor) else (own, ())
    return _from_local(local, _mesh(own, group), [Shard(0), *placements], (len(own) * group.size(), *own.shape[1:]))


def own_part(stored: Tensor, like: Tensor, group: ProcessGroup, name: str) -> Tensor:
    """What the rank that holds `like` takes from `as_whole`'s result, from all E experts, or from its own alone."""
    if is_whole(stored):
        own = _without_first_dimension(stored, like, group, name)
        return own if like.ndim else own.reshape(())
    if not _has_all_experts(stored, like, group):
        return stored
    if not isinstance(stored, DTensor):
        return stored.chunk(group.size())[group.rank()].clone()
    own = stored.full_tensor().chunk(group.size())[group.rank()]
    return distribute_tensor(own.clone(), stored.device_mesh, stored.placements, src_data_rank=None)


def is_whole(tensor: object) -> bool:
    return isinstance(tensor, DTensor) and _DIMENSION in (tensor.device_mesh.mesh_dim_names or ())


def _has_all_experts(stored: Tensor, like: Tensor, group: ProcessGroup) -> bool:
    """A factored moment, such as Adafactor's, has a size of 1 in some dimension."""
    if not like.ndim or stored.ndim != like.ndim or len(stored) != len(like) * group.size():
        return False
    return all(size in (1, wanted) for size, wanted in zip(stored.shape[1:], like.shape[1:], strict=True))


def _without_first_dimension(whole: Any, like: Any, group: ProcessGroup, name: str) -> Tensor:
    """The mesh of a DTensor from a file still says which rank saved it, but its process groups may be gone."""
    theirs, ours = (_place(mesh) for mesh in (whole.device_mesh, _mesh(like, group)))
    if theirs != ours:
        raise ValueError(
            f"{name} holds the experts of rank {theirs}, and this is rank {ours}. Load each rank's own state dict, "
            "or change the layout through torch.distributed.checkpoint."
        )
    if not isinstance(like, DTensor):
        return whole.to_local()
    shape = (len(whole) // group.size(), *whole.shape[1:])
    return _from_local(whole.to_local(), like.device_mesh, whole.placements[1:], shape)


def _place(mesh: Any) -> str:
    return " and ".join(f"{index} of {size}" for index, size in zip(mesh.get_coordinate(), mesh.shape, strict=True))


def _mesh(own: Tensor, group: ProcessGroup) -> DeviceMesh:
    with torch.device("cpu"):
        ranks = torch.tensor(dist.get_process_group_ranks(group))
        groups = [group]
        if isinstance(own, DTensor):
            # This rank knows only its own row and column. They are all that it uses, and in a grid they give the rest.
            offsets = own.device_mesh.mesh - dist.get_rank()
            ranks = torch.stack([rank + offsets for rank in ranks])
            groups += own.device_mesh.get_all_groups()
        names = (_DIMENSION, *(f"data{index}" for index in range(1, len(groups))))
        return DeviceMesh.from_group(groups, "cpu" if own.is_meta else own.device.type, ranks, mesh_dim_names=names)


def _from_local(local: Tensor, mesh: DeviceMesh, placements: Any, shape: tuple[int, ...]) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)
