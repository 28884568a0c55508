"""Tokens that all ranks of a tensor-parallel mesh hold, as a share for each."""

from functools import partial
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from moekit.distributed.traffic import ByteCounter
from moekit.router.router import Routing
from moekit.token_dispatcher.base import Arrival, Dispatcher, Handle, LocalExperts, Wrapper
from moekit.token_dispatcher.counts import Counts
from moekit.token_dispatcher.static import StaticDispatcher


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
    num_own: int  # in this rank's, without padding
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
        padded = self._padded(own_tokens, own_routing, tokens, experts)
        arrival, handle = self.inner.dispatch(*padded, experts, counts)
        return arrival, SharingHandle(handle, len(tokens), len(own_tokens), sent)

    def combine(self, rows: Tensor, handle: SharingHandle[Handle]) -> Tensor:
        share = self.inner.combine(rows, handle.inner)
        if len(share) > handle.num_own:
            share = share[: handle.num_own]
        self._count_gather(handle.sent, handle.num_tokens, share)
        return all_shares(share, self.mesh, handle.num_tokens)

    def with_loans(self, experts: LocalExperts, handle: SharingHandle[Handle]) -> LocalExperts:
        return self.inner.with_loans(experts, handle.inner)

    def count(self, tokens: Tensor, routing: Routing, experts: LocalExperts, *extra: Tensor) -> Tensor:
        return self.inner.count(*self._padded(*self._share(tokens, routing), tokens, experts), experts, *extra)

    def longest_share(self, tokens: Tensor, experts: LocalExperts) -> int:
        """Among all the ranks that share the experts."""
        return -(-len(tokens) // self.mesh.size())

    def _padded(self, own: Tensor, routing: Routing, tokens: Tensor, experts: LocalExperts) -> tuple[Tensor, Routing]:
        """With fixed sizes, all ranks must send as many tokens. Those that are added name no expert."""
        if not isinstance(self.innermost, StaticDispatcher):
            return own, routing
        below = (0, 0, 0, self.longest_share(tokens, experts) - len(own))
        if not any(below):
            return own, routing
        return F.pad(own, below), Routing(F.pad(routing.expert_ids, below, value=-1), F.pad(routing.weights, below))

    def _count_gather(self, sent: ByteCounter, num_tokens: int, share: Tensor) -> None:
        """DTensor pads each share to the length of the longest."""
        size = self.mesh.size()
        longest = -(-num_tokens // size)
        sent.add_rows((size - 1) * longest, share)

    def _share(self, tokens: Tensor, routing: Routing) -> tuple[Tensor, Routing]:
        return my_share(tokens, self.mesh), Routing(*(my_share(each, self.mesh) for each in routing))
