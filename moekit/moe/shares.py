"""Tokens that all ranks of a tensor-parallel mesh hold, as a share for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from moekit.distributed.traffic import ByteCounter
from moekit.kernels import eager
from moekit.moe.routed import LocalExperts, RoutedExperts, as_tokens
from moekit.router.router import Routing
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


class RoutedInShares(RoutedExperts):
    """Each rank of `mesh` sends only its share of the tokens to the experts, and all get all the results."""

    def __init__(self, mesh: DeviceMesh, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.mesh = mesh
        self.batch_sizes = (1, 1)  # this rank's and the largest, among the ranks that share the experts

    def __call__(
        self, x: Tensor, routing: Routing, experts: LocalExperts, overlap_fn: Callable[[], object] | None = None
    ) -> Tensor:
        if eager.is_transformed():
            raise NotImplementedError(
                "torch.func and forward-mode AD cannot go through shard's tp, or transformers' expert parallelism."
            )
        tokens = as_tokens(x)
        count_gather = partial(
            self._count_gather, self.dispatcher.traffic.counter(experts.module.training), len(tokens)
        )
        if self.mesh.size() > 1:  # the gathers of the shares' gradients are collectives too
            routing = self.link_backward(x, routing, experts)
        share = my_share(tokens, self.mesh)
        ids, weights = (my_share(each, self.mesh) for each in routing)
        for each in (share, weights):
            if each.requires_grad and self.mesh.size() > 1:  # backward gathers the shares' gradients
                each.register_hook(count_gather)

        num_own = len(share)
        is_static = isinstance(self.dispatcher, StaticDispatcher)  # then all ranks must send as many tokens
        own_size, largest_size = self.batch_sizes
        longest = -(-(len(tokens) * largest_size // own_size) // self.mesh.size())
        if missing := is_static and longest - num_own:
            below = (0, 0, 0, missing)
            share = F.pad(share, below)
            ids = F.pad(ids, below, value=-1)
            weights = F.pad(weights, below)
        y = super().__call__(share, Routing(ids, weights), experts, overlap_fn)
        count_gather(y)
        y = all_shares(y[:num_own] if missing else y, self.mesh, len(tokens))
        return y if x.ndim == 2 else y.view(x.shape)

    def _count_gather(self, sent: ByteCounter, num_tokens: int, share: Tensor) -> None:
        """DTensor pads each share to the length of the longest."""
        size = self.mesh.size()
        longest = -(-num_tokens // size)
        sent.add_rows((size - 1) * longest, share)
