"""Tokens that all ranks of a tensor-parallel mesh hold, as a share for each."""

from functools import partial
from typing import Generic, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from moekit.distributed.traffic import ByteCounter
from moekit.router.batch import Routing
from moekit.token_dispatcher.base import Arrival, Dispatcher, Handle, LocalExperts, Wrapper
from moekit.token_dispatcher.counts import Counts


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


class SharingHandle(NamedTuple, Generic[Handle]):
    inner: Handle
    num_tokens: int  # in all the shares
    sent: ByteCounter


class SharingDispatcher(Wrapper[SharingHandle[Handle]]):
    """Each rank of `mesh` sends only its share of the tokens through `inner`, and all get all the results."""

    def __init__(self, inner: Dispatcher[Handle], mesh: DeviceMesh) -> None:
        super().__init__(inner)
        self.mesh = mesh

    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Counts | None = None
    ) -> tuple[Arrival, SharingHandle[Handle]]:
        sent = self.traffic.counter(experts.module.training)
        own_tokens, own_routing = self._share(tokens, routing)
        for share in (own_tokens, own_routing.weights):
            if share.requires_grad and self.mesh.size() > 1:  # backward gathers the shares' gradients
                share.register_hook(partial(self._count_gather, sent, len(tokens)))
        arrival, handle = self.inner.dispatch(own_tokens, own_routing, experts, counts)
        return arrival, SharingHandle(handle, len(tokens), sent)

    def combine(self, rows: Tensor, handle: SharingHandle[Handle]) -> Tensor:
        share = self.inner.combine(rows, handle.inner)
        self._count_gather(handle.sent, handle.num_tokens, share)
        return all_shares(share, self.mesh, handle.num_tokens)

    def with_loans(self, experts: LocalExperts, handle: SharingHandle[Handle]) -> LocalExperts:
        return self.inner.with_loans(experts, handle.inner)

    def count(self, tokens: Tensor, routing: Routing, experts: LocalExperts, *extra: Tensor) -> Tensor:
        return self.inner.count(*self._share(tokens, routing), experts, *extra)

    def _count_gather(self, sent: ByteCounter, num_tokens: int, share: Tensor) -> None:
        """DTensor pads each share to the length of the longest."""
        size = self.mesh.size()
        longest = -(-num_tokens // size)
        sent.add_rows((size - 1) * longest, share)

    def _share(self, tokens: Tensor, routing: Routing) -> tuple[Tensor, Routing]:
        return my_share(tokens, self.mesh), Routing(*(my_share(each, self.mesh) for each in routing))
