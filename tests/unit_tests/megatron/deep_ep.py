"""DeepEP's `Buffer` on torch.distributed, under Megatron's own `flex` dispatcher and autograd functions.

It has the arguments and results of DeepEP 1.2's normal kernels. Unlike them it also takes fp32 tokens.
"""

import importlib.util
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core.transformer.moe import fused_a2a, token_dispatcher


class Event:
    def __init__(self, event=None):
        pass

    def current_stream_wait(self):
        pass


class Handle(NamedTuple):
    tokens: torch.Tensor  # the token of each row that was sent
    num_tokens: int
    sent: list[int]
    received: list[int]


class Buffer:
    loads = None  # the routes that each local expert got in the latest dispatch

    def __init__(self, group, num_nvl_bytes=0, num_rdma_bytes=0):
        self.group = group
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes

    @staticmethod
    def set_num_sms(new_num_sms):
        assert new_num_sms % 2 == 0

    @staticmethod
    def get_dispatch_config(num_ranks):
        return SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 0, get_rdma_buffer_size_hint=lambda *_: 0)

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(self, topk_idx, num_experts, **streams):
        """An id of -1 is no route."""
        assert topk_idx.dtype == torch.int64
        assert topk_idx.is_contiguous()
        chosen = (topk_idx[..., None] == torch.arange(num_experts, device=topk_idx.device)).any(1)
        is_token_in_rank = chosen.unflatten(1, (self.group.size(), -1)).any(2)
        return is_token_in_rank.sum(0).int(), None, chosen.sum(0).int(), is_token_in_rank, Event()

    def dispatch(
        self,
        x,
        handle=None,
        num_tokens_per_rank=None,
        num_tokens_per_rdma_rank=None,
        is_token_in_rank=None,
        num_tokens_per_expert=None,
        topk_idx=None,
        topk_weights=None,
        **streams,
    ):
        """A token goes once to each of its ranks. There the ids are local, and the others are -1 with no weight."""
        assert x.is_contiguous()
        if handle is not None:
            return self._exchange(x[handle.tokens], handle.sent, handle.received), None, None, None, None, Event()
        assert topk_weights.dtype == torch.float32
        received = self._exchange(num_tokens_per_rank).tolist()
        handle = Handle(is_token_in_rank.T.nonzero()[:, 1], len(x), num_tokens_per_rank.tolist(), received)
        rows, ids, weights = (
            self._exchange(each[handle.tokens], handle.sent, received) for each in (x, topk_idx, topk_weights)
        )
        Buffer.loads = self._exchange(num_tokens_per_expert).view(self.group.size(), -1).sum(0).tolist()
        ids -= self.group.rank() * len(self.loads)
        elsewhere = (ids < 0) | (ids >= len(self.loads))
        return rows, ids.masked_fill(elsewhere, -1), weights.masked_fill(elsewhere, 0), self.loads, handle, Event()

    def combine(self, x, handle, topk_weights=None, **streams):
        """Plain sums, with no weighting. A token that went nowhere gets zeros."""

        def summed(rows):
            assert rows.is_contiguous()
            returned = self._exchange(rows, handle.received, handle.sent).float()
            totals = returned.new_zeros(handle.num_tokens, rows.shape[1])
            return totals.index_add_(0, handle.tokens, returned).to(rows.dtype)

        return summed(x), None if topk_weights is None else summed(topk_weights), Event()

    def _exchange(self, rows, sent=None, received=None):
        result = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows, received, sent, self.group)
        return result


@contextmanager
def deep_ep():
    """Megatron looks for the package as it is imported, so its wrappers come from a second copy of their module."""
    package = SimpleNamespace(Buffer=Buffer, EventHandle=Event, EventOverlap=Event)
    wrappers = importlib.util.module_from_spec(fused_a2a.__spec__)
    with patch.dict(sys.modules, {"deep_ep": package, "deep_ep.utils": package}):
        fused_a2a.__spec__.loader.exec_module(wrappers)
    names = ("fused_dispatch", "fused_combine", "set_deepep_num_sms")
    with patch.multiple(token_dispatcher, **{name: getattr(wrappers, name) for name in names}):
        yield
