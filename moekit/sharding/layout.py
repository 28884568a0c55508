"""The user's mesh, seen in the two ways that dense weights and experts need."""

from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


class Sizes(NamedTuple):
    pp: int = 1
    dp: int = 1
    ep: int = 1
    tp: int = 1


def sizes_of(mesh: DeviceMesh) -> Sizes:
    if not isinstance(mesh, DeviceMesh):
        raise ValueError(f"mesh must be a DeviceMesh, such as init_device_mesh gives, but is {mesh!r}.")
    names = mesh.mesh_dim_names
    if not names or set(names) - set(Sizes._fields):
        raise ValueError(f"The mesh's dimensions must be named from {Sizes._fields}, but are {names}.")
    if mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
        raise ValueError(
            f"The mesh must hold all ranks in order, as init_device_mesh's do, but is {mesh.mesh.tolist()}."
        )
    return Sizes(**dict(zip(names, mesh.shape, strict=True)))


class Layout:
    """Dense weights are sharded over `ep` as they are over `dp`.

    With `spread_over_tp` the experts are spread over `ep` × `tp`. Otherwise they are sharded over `tp` as over `dp`.
    """

    def __init__(self, mesh: DeviceMesh, spread_over_tp: bool) -> None:
        self.pp, self.data, self.tp = _regroup(mesh, dist.group.WORLD, pp="pp", data="dp ep", tp="tp")
        self.expert_data, self.experts = (
            _regroup(mesh, dist.group.WORLD, pp="pp", expert_data="dp", experts="ep tp")
            if spread_over_tp
            else _regroup(mesh, dist.group.WORLD, pp="pp", expert_data="dp tp", experts="ep")
        )[1:]
        self.stage = self.pp.get_local_rank()
        self.stages = self.pp.size()
        self.is_first = self.stage == 0
        self.is_last = self.stage == self.stages - 1
        self.device = torch.empty(0, device=mesh.device_type).device  # with the current GPU's index


@cache  # process groups are never freed, so each is made once in a `world`
def _regroup(mesh: DeviceMesh, world: object, **merged: str) -> tuple[DeviceMesh, ...]:
    """Each dimension of a new mesh, merged from those of `mesh` in their own order, so that its ranks ascend."""
    names = mesh.mesh_dim_names or ()
    groups = [[index for index, name in enumerate(names) if name in parts.split()] for parts in merged.values()]
    shape = [torch.Size(mesh.shape[index] for index in group).numel() for group in groups]
    ranks = mesh.mesh.permute([index for group in groups for index in group]).reshape(shape)
    whole = DeviceMesh(mesh.device_type, ranks, mesh_dim_names=tuple(merged))
    return tuple(whole[name] for name in merged)
