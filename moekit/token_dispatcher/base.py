"""What every dispatcher does, and the one for a rank that holds all experts. R is the number of rows received."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.distributed.collectives import Wait
from moekit.distributed.traffic import ByteCounter, Traffic
from moekit.router.router import Routing
from moekit.token_dispatcher.counts import Counts

Handle = TypeVar("Handle")


class Received(NamedTuple):
    """The work for this rank's experts, in the order of their arguments."""

    rows: Tensor  # [R, H]
    expert_ids: Tensor  # [R, k], numbered within this rank; -1 for padding and for experts elsewhere
    weights: Tensor  # [R, k]
    num_routes: int | None  # an upper bound on the ids that are not -1, if the host knows one


PendingDispatch = Callable[[], Received]  # waits for the rows that are in flight


def split_tokens(tokens: Tensor, routing: Routing, num_chunks: int, offset: int = 0) -> list[tuple[Tensor, Routing]]:
    """Sizes differ by at most one. Ranks with different `offset`s have their longer chunks in different places."""
    bounds = [(len(tokens) * index + offset) // num_chunks for index in range(num_chunks + 1)]
    sizes = [stop - start for start, stop in pairwise(bounds)]
    parts = zip(*(each.split(sizes) for each in (tokens, *routing)), strict=True)
    return [(own_tokens, Routing(ids, weights)) for own_tokens, ids, weights in parts]


class Dispatcher(ABC, Generic[Handle]):
    """Moves rows, in four steps: `count`, `plan`, `dispatch` and `combine`.

    It keeps nothing between them. The handle has all that a micro-batch needs, so micro-batches may interleave.
    """

    group: ProcessGroup | None = None  # None for a rank that is alone
    counts_length = 0  # of the tensor that `count` returns
    traffic: Traffic

    def count(self, tokens: Tensor, routing: Routing, experts_train: bool, *extra: Tensor) -> Tensor | None:
        """Tell the other ranks what this one will send, and which gradients it needs. `extra` counts go along.

        There is no host sync and the shapes are fixed, so a CUDA graph can capture this step.
        """
        return None

    @abstractmethod
    def plan(self, tokens: Tensor, routing: Routing, counts: Counts | None, sent: ByteCounter) -> Handle:
        """Work out where each of the `tokens` [T, H] goes. The bytes that follow this plan are added to `sent`."""

    @abstractmethod
    def dispatch(self, tokens: Tensor, routing: Routing, handle: Handle) -> PendingDispatch:
        """Start sending the tokens to their experts' ranks."""

    @abstractmethod
    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        """Return the experts' `rows` [R, H] to the ranks they came from, and sum them by token [T, H]."""

    def start_combine(self, rows: Tensor, handle: Handle) -> Wait:
        """`combine`, for a caller that has other work to do while the rows travel."""
        y = self.combine(rows, handle)
        return lambda: y

    def check_agreement(self, device: torch.device, training: bool | None = None) -> None:
        """Raise if the ranks' configs differ. `plan` does too, but a router with collectives would hang before that.

        Only the first call checks. With `training`, every call checks, and the ranks must agree on that too.
        """


class LocalDispatcher(Dispatcher[None]):
    """Moves nothing: the experts gather their own rows and sum their own outputs."""

    def __init__(self) -> None:
        self.traffic = Traffic()

    def plan(self, tokens: Tensor, routing: Routing, counts: Counts | None, sent: ByteCounter) -> None:
        return None

    def dispatch(self, tokens: Tensor, routing: Routing, handle: None) -> PendingDispatch:
        return lambda: Received(tokens, routing.expert_ids, routing.weights, num_routes=None)

    def combine(self, rows: Tensor, handle: None) -> Tensor:
        return rows
