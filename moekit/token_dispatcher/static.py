"""Dispatch with fixed sizes and no host sync, so that a CUDA graph can capture the whole layer.

A token goes to a rank at most once, so T rows for each pair of ranks always suffice, and nothing is dropped. Here every
token goes to every rank, which computes only the routes that are its own. Across nodes it goes in two levels.
"""

from typing import Any

import torch
from torch import Tensor

from moekit.distributed.traffic import ByteCounter
from moekit.kernels import eager
from moekit.router.router import Routing
from moekit.token_dispatcher.all_to_all import AllToAllDispatcher
from moekit.token_dispatcher.counts import CallForm, Counts, NeedsGrad, TokenCounts
from moekit.torch_internals import assert_async

_SAME_CALLS = "With static_dispatch, all ranks that share the experts must pass as many tokens, in the same dtype"
_SAME_HEADERS = f"{_SAME_CALLS} and grad mode, and with the same config."


class StaticDispatcher(AllToAllDispatcher):
    """The counts depend only on the form of a call, so the host reads them once for each form.

    After that they still travel, and the device checks that the ranks agree.
    """

    sends_to_every_rank = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._known: dict[tuple, TokenCounts] = {}

    def destinations(self, expert_ids: Tensor) -> Tensor:
        return torch.arange(self.placement.num_ranks, device=expert_ids.device).repeat(len(expert_ids), 1)

    def own_counts(self, tokens: Tensor, routing: Routing) -> tuple[Tensor, ...]:
        rows = tokens.new_full((self.placement.num_ranks,), len(tokens), dtype=torch.int64)
        counts = rows, rows * routing.expert_ids.shape[1]
        return counts if self.relays is None else (*counts, rows[: self.relays.nodes.count])

    def count(self, tokens: Tensor, routing: Routing, experts_train: bool, *extra: Tensor) -> Tensor:
        """No rank can hear in time which gradients the others need, so all are sent."""
        if self._seeks_nodes:
            self._find_nodes(tokens, routing)
        self.check_agreement(tokens.device)
        needs_grad = (NeedsGrad.TOKENS | NeedsGrad.WEIGHTS) * torch.is_grad_enabled()
        counts = [*self.own_counts(tokens, routing)]
        if self.options.overlap_chunks > 1:
            counts += self.chunks_counts(tokens, routing)
        return self.count_exchange.start(counts, needs_grad, CallForm.of(tokens, routing))

    @eager.uncompiled
    def read(self, tokens: Tensor, routing: Routing, counts: Counts | None, sent: ByteCounter) -> TokenCounts:
        if isinstance(counts, TokenCounts):
            return counts
        assert counts is not None
        form = CallForm.of(tokens, routing), len(tokens), tokens.device
        table = counts.view(self.placement.num_ranks, -1)
        if known := self._known.get(form):
            sent.add_rows(len(table) - 1, table)
            sizes_and_headers = table[:, :: table.shape[1] - 1]  # a header changes with the config's live options
            assert_async((sizes_and_headers == sizes_and_headers[:1]).all(), _SAME_HEADERS)
            return known
        if eager.is_capturing(tokens.device):
            raise RuntimeError("Before it is captured, a layer with static_dispatch needs one call of the same shape.")
        if len(set(sizes := table[:, 0].tolist())) > 1:
            raise ValueError(f"{_SAME_CALLS}, but they have {sizes}. Pad them, and pass a padding mask.")
        if len(set(table[:, -1].tolist())) > 1:  # not all ranks are here to be asked for the details
            raise ValueError(f"{_SAME_HEADERS} This rank has {form[0]}.")
        self.traffic.move_to(tokens.device)
        self._known[form] = super().read(tokens, routing, counts.clone(), sent)
        return self._known[form]

    def check_agreement(self, device: torch.device, training: bool | None = None) -> None:
        """Only in the first call, since it takes a host sync."""
        super().check_agreement(device)
