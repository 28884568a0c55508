"""What every dispatcher does. R is the number of rows that a rank receives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.distributed.seeds import draws_as_now
from moekit.distributed.traffic import Traffic
from moekit.router.router import Routing
from moekit.token_dispatcher.counts import Counts

Handle = TypeVar("Handle")


class Received(NamedTuple):
    """The work for this rank's experts."""

    rows: Tensor  # [R, H]
    expert_ids: Tensor  # [R, k], numbered within this rank; -1 for padding and for experts elsewhere
    weights: Tensor  # [R, k]
    num_routes: int | None  # at least as many as there are ids that are not -1, if the host knows


Arrival = Callable[[], Received]  # waits for the rows that are on their way


class LocalExperts(NamedTuple):
    """This rank's experts."""

    module: nn.Module  # has their parameters
    compute: Callable[..., Tensor]  # the fields of `Received` -> [R, H]
    replay_draws: Callable[[torch.device], Callable[[], AbstractContextManager]] = draws_as_now  # for a recompute
    can_lend: bool = False  # whether `compute` takes `loans=`, and a copy of the parameters computes the same
    layer: nn.Module | None = None  # the whole layer around `module`, where that is moekit's own

    def need_grad(self) -> bool:
        return any(each.requires_grad for each in chain(self.module.parameters(), self._adapted()))

    def layer_parameters(self) -> list[Tensor]:
        """Those whose gradients may wait for the end of the layer's backward."""
        return [*_unmanaged(self.layer or self.module), *self._adapted()]

    def _adapted(self) -> list[Tensor]:
        """PEFT adapts frozen experts through a parametrization, and keeps the adapters' parameters elsewhere."""
        names = getattr(self.module, "parametrizations", ())
        if not names or any(each.requires_grad for each in self.module.parameters()):
            return []
        return [getattr(self.module, name) for name in names]


def _unmanaged(root: nn.Module) -> Iterator[Tensor]:
    """Leaves out what FSDP or a wrapper like it manages, which takes the gradients as soon as its module is done."""
    modules: list[Any] = [root]
    for module in modules:
        if module is not None and not _is_torchs_wrapper(module.__class__):
            modules += module._modules.values()
            for parameter in module._parameters.values():
                if parameter is not None and parameter.numel() and not hasattr(parameter, "__fsdp_param__"):
                    yield parameter


@cache
def _is_torchs_wrapper(kind: type) -> bool:
    return any(base.__module__.startswith("torch.distributed") for base in kind.__mro__)


class Dispatcher(ABC, Generic[Handle]):
    """All that `combine` needs is in the handle, and none of it in the dispatcher. So micro-batches may interleave."""

    group: ProcessGroup | None = None  # None for a rank that is alone
    counts_length = 0  # of what `count` returns
    runs_experts = False  # whether `dispatch` may call them itself
    traffic: Traffic  # a wrapper shares that of the dispatcher inside it

    @abstractmethod
    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Counts | None = None
    ) -> tuple[Arrival, Handle]:
        """Start sending `tokens` [T, H] to their experts' ranks. `counts` are from `count`, if the caller used that.

        The ranks tell each other whether their `experts` need gradients. Bounded passes also run them.
        """

    @abstractmethod
    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        """Return the experts' `rows` [R, H] to the ranks they came from, and sum them by token [T, H]."""

    def with_loans(self, experts: LocalExperts, handle: Handle) -> LocalExperts:
        """`experts`, and those that this rank borrows for the micro-batch of `handle`."""
        return experts

    def count(self, tokens: Tensor, routing: Routing, experts: LocalExperts, *extra: Tensor) -> Tensor:
        """The first step of `dispatch`, for a schedule that takes it early: [counts_length] int64, on the device.

        It has no host sync and its shapes are fixed, so a CUDA graph can capture it. `extra` are a wrapper's counts.
        """
        return tokens.new_empty(0, dtype=torch.int64)

    def check_agreement(self, device: torch.device, training: bool | None = None) -> None:
        """Raise if the ranks' configs differ. `dispatch` does too, which is too late for a router with collectives.

        Only the first call checks, unless `training` is given, in which the ranks must then agree too.
        """

    @property
    def innermost(self) -> Any:
        """The dispatcher inside all wrappers."""
        return self


class Wrapper(Dispatcher[Handle]):
    """A dispatcher that adds something to `inner`, and leaves the counting to it."""

    def __init__(self, inner: Dispatcher) -> None:
        self.inner = inner
        self.group = inner.group
        self.counts_length = inner.counts_length
        self.runs_experts = inner.runs_experts

    @property
    def traffic(self) -> Traffic:  # type: ignore[override]
        return self.inner.traffic

    @property
    def innermost(self) -> Any:
        return self.inner.innermost

    def count(self, tokens: Tensor, routing: Routing, experts: LocalExperts, *extra: Tensor) -> Tensor:
        return self.inner.count(tokens, routing, experts, *extra)

    def check_agreement(self, device: torch.device, training: bool | None = None) -> None:
        self.inner.check_agreement(device, training)
