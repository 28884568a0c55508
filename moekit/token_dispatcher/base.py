"""What every dispatcher does, in five steps that a schedule may spread out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.router.router import Routing


class Parcel(NamedTuple):
    """Tokens on their way. Dispatchers keep nothing themselves, so calls may interleave."""

    rows: Tensor  # [R, H]
    routes: Tensor  # each row's routing, in the dispatcher's own form. It carries the weights' gradient
    handle: Any  # immutable; the later steps need it


class Delivery(NamedTuple):
    """The work for this rank's experts."""

    rows: Tensor  # [R, H]
    expert_ids: Tensor  # [R, k], numbered within this rank; -1 for padding and for experts elsewhere
    weights: Tensor  # [R, k]
    num_routes: int | None  # at least as many as there are ids that are not -1, if the host knows
    handle: Any


class Dispatcher(ABC):
    group: ProcessGroup | None = None  # None for a rank that is alone

    def dispatch(self, tokens: Tensor, routing: Routing, experts_train: bool = True) -> Delivery:
        """Send `tokens` [T, H] to their experts' ranks, all in one pass."""
        return self.open(self.send(self.pack(tokens, routing, experts_train))())

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        """Return the experts' `rows` [R, H] to the ranks they came from, and sum them by token [T, H]."""
        return self.unpack(self.send_back(rows, handle), handle)

    def check_agreement(self, device: torch.device) -> None:  # noqa: B027 (a lone rank has nobody to differ from)
        """Raise if the ranks' configs differ. `pack` does so too, which is too late for a router with collectives."""

    @abstractmethod
    def pack(self, tokens: Tensor, routing: Routing, experts_train: bool, most_rows: int | None = None) -> Parcel:
        """`experts_train`: whether this rank's need gradients. With `most_rows`, see passes.py."""

    @abstractmethod
    def send(self, parcel: Parcel) -> Callable[[], Parcel]:
        """Start sending, and return the function that waits for what this rank receives."""

    @abstractmethod
    def open(self, parcel: Parcel) -> Delivery: ...

    @abstractmethod
    def send_back(self, rows: Tensor, handle: Any) -> Tensor: ...

    @abstractmethod
    def unpack(self, rows: Tensor, handle: Any) -> Tensor: ...
