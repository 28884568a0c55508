"""Tokens that all ranks of a tensor-parallel mesh hold, as a share for each."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from moekit.router.router import Routing
from moekit.token_dispatcher.base import Delivery, Dispatcher, Parcel
from moekit.token_dispatcher.remote import Handle, RemoteDispatcher


def my_share(whole: Tensor, mesh: DeviceMesh, dim: int = 0) -> Tensor:
    if mesh.size() == 1:
        return whole
    return DTensor.from_local(whole, mesh, [Replicate()]).redistribute(placements=[Shard(dim)]).to_local()


def all_shares(share: Tensor, mesh: DeviceMesh, length: int, dim: int = 0) -> Tensor:
    """The opposite of `my_share`, and so its gradient."""
    return share if mesh.size() == 1 else sharded(share, mesh, length, dim).full_tensor()


def sharded(share: Tensor, mesh: DeviceMesh, length: int, dim: int) -> DTensor:
    """`length` is that of the whole along `dim`, which shares of uneven size do not tell."""
    shape = torch.Size((*share.shape[:dim], length, *share.shape[dim + 1 :]))
    stride = tuple(shape[each + 1 :].numel() for each in range(len(shape)))
    return DTensor.from_local(share.contiguous(), mesh, [Shard(dim)], shape=shape, stride=stride)


class SharingDispatcher(Dispatcher):
    """Each rank of `mesh` sends only its share of the tokens through `inner`, and all get all the results."""

    def __init__(self, inner: RemoteDispatcher, mesh: DeviceMesh) -> None:
        self.inner, self.mesh, self.group = inner, mesh, inner.group

    def check_agreement(self, device: torch.device) -> None:
        self.inner.check_agreement(device)

    def pack(self, tokens: Tensor, routing: Routing, experts_train: bool, most_rows: int | None = None) -> Parcel:
        mine, *routes = (my_share(each, self.mesh) for each in (tokens, *routing))
        parcel = self.inner.pack(mine, Routing(*routes), experts_train, most_rows)
        return parcel._replace(handle=parcel.handle._replace(shared_tokens=len(tokens)))

    def send(self, parcel: Parcel) -> Callable[[], Parcel]:
        return self.inner.send(parcel)

    def open(self, parcel: Parcel) -> Delivery:
        return self.inner.open(parcel)

    def send_back(self, rows: Tensor, handle: Handle) -> Tensor:
        return self.inner.send_back(rows, handle)

    def unpack(self, rows: Tensor, handle: Handle) -> Tensor:
        return all_shares(self.inner.unpack(rows, handle), self.mesh, handle.shared_tokens)
