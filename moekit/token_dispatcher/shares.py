"""Tokens that all ranks of a tensor-parallel mesh hold, as a share for each. One function is the other's gradient."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard


def my_share(whole: Tensor, mesh: DeviceMesh, dim: int = 0) -> Tensor:
    if mesh.size() == 1:
        return whole
    return DTensor.from_local(whole, mesh, [Replicate()]).redistribute(placements=[Shard(dim)]).to_local()


def all_shares(share: Tensor, mesh: DeviceMesh, length: int, dim: int = 0) -> Tensor:
    """`length` is that of the whole along `dim`, which shares of uneven size do not tell."""
    return share if mesh.size() == 1 else replicated(share, mesh, length, dim).to_local()


def replicated(share: Tensor, mesh: DeviceMesh, length: int, dim: int) -> DTensor:
    shape = torch.Size((*share.shape[:dim], length, *share.shape[dim + 1 :]))
    stride = tuple(shape[each + 1 :].numel() for each in range(len(shape)))
    whole = DTensor.from_local(share.contiguous(), mesh, [Shard(dim)], shape=shape, stride=stride)
    return whole.redistribute(placements=[Replicate()])
