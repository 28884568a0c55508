"""Recording a router's choices, and playing them back, in a forward pass and again in its recompute."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from moekit import torch_internals
from moekit.router import recompute
from moekit.router.recompute import Region, is_recompute
from moekit.torch_internals import (
    current_autograd_node,
    disable_compile,
    next_sequence_nr,
    sequence_nr,
    without_dispatch_modes,
)


class Start(NamedTuple):
    """Where a `replay_routing` context was entered."""

    regions: list[Region]  # around it. Their recompute enters it again
    graph_task: int  # the backward pass that was running, or -1
    sequence_nr: int  # of the first autograd node that is made inside it

    @classmethod
    def here(cls) -> "Start":
        return cls(recompute.open_regions(), torch_internals.current_graph_task_id(), next_sequence_nr())


# For each checkpointed region, what its first pass was given: ids, or None where a tape only recorded.
_GIVEN: WeakKeyDictionary[Region, dict["Tape", Tensor | None]] = WeakKeyDictionary()


class Tape:
    """One router's part in `record_routing` and `replay_routing`."""

    def __init__(self) -> None:
        self.name = ""  # of the layer
        self.has_been_used = False  # until then, a router need not ask it anything
        self.recording: dict[str, Tensor] | None = None
        self.playing: Tensor | None = None
        self.start: Start | None = None  # of the context that is playing
        self.played_until: int | None = None  # the autograd sequence number at which the last one ended
        self._is_recomputing = False  # set by hooks, since a compiled call cannot ask autograd

    def __reduce__(self) -> tuple:
        """A copy of the model is in none of the original's contexts."""
        return Tape, ()

    def exchange(self, ids: Tensor) -> Tensor | None:
        """Takes the router's own choice, and returns the ids to use instead, if any. Records those that are used."""
        if self.is_idle():
            return None
        return run_eagerly(self._exchange, ids)

    def is_idle(self) -> bool:
        if self.recording is not None or self.playing is not None or self._is_recomputing:
            return False
        return torch.compiler.is_compiling() or self.played_until is None or not is_recompute()

    def _exchange(self, is_compiled: bool, ids: Tensor) -> Tensor | None:
        given = self.given(is_compiled)
        self.record(ids if given is None else given)
        return given

    def record(self, ids: Tensor) -> None:
        if self.recording is None or is_recompute():
            return
        if self.name in self.recording:
            raise RuntimeError(f"Layer {self.name!r} ran twice in one `record_routing`. Use one for each pass.")
        self.recording[self.name] = ids

    def given(self, is_compiled: bool) -> Tensor | None:
        """The ids that this call must use, if any."""
        start = self.start
        # A context that was open before backward began says nothing about the passes that backward repeats.
        if is_recompute() and (start is None or start.graph_task != torch_internals.current_graph_task_id()):
            ids = self._of_first_pass(is_compiled)
            self._keep(ids, recompute.open_regions())
            return ids
        entered_again = [] if start is None else start.regions
        self._keep(self.playing, [each for each in recompute.open_regions() if each not in entered_again])
        return self.playing

    def _keep(self, ids: Tensor | None, around: list[Region]) -> None:
        """For the recompute of each of these regions."""
        if ids is not None and around:
            with without_dispatch_modes():  # selective checkpointing expects the same ops in both passes
                ids = ids.clone()  # the caller may fill the same tensor for the next batch
        for region in around:
            given = _GIVEN.setdefault(region, {})
            if self not in given:
                self._flag_recompute_of(region)
            given[self] = ids

    def _flag_recompute_of(self, region: Region) -> None:
        earlier: list[bool] = []

        def before() -> None:
            earlier.append(self._is_recomputing)
            self._is_recomputing = True

        def after() -> None:
            self._is_recomputing = earlier.pop()

        recompute.around_recompute(region, before, after)

    def _of_first_pass(self, is_compiled: bool) -> Tensor | None:
        region = recompute.recomputed_region()
        if region is None:
            return self._by_sequence_nr()
        if self in _GIVEN.get(region, ()):
            return _GIVEN[region][self]
        if recompute.is_reentrant(region):
            return self._by_sequence_nr() if recompute.may_be_unpacking() else None
        if is_compiled:
            raise RuntimeError(
                f"Layer {self.name!r} is compiled, and cannot repeat inside `replay_routing` or `record_routing` "
                "a checkpointed pass that ran outside them. Call backward outside them."
            )
        return None

    def _by_sequence_nr(self) -> Tensor | None:
        """For an unknown kind of checkpoint, judge by when the running autograd node was made.

        Inside the open context, its ids apply. After the last context had ended, none do.
        """
        node = current_autograd_node()
        made_at = -1 if node is None else sequence_nr(node)
        if self.start is not None and made_at >= max(self.start.sequence_nr, self.played_until or 0):
            return self.playing
        is_pending = any(given.get(self) is not None for given in _GIVEN.values())
        if self.start is None and made_at >= (self.played_until or -1) and not is_pending:
            return None
        raise RuntimeError(
            f"A recompute of layer {self.name!r} cannot tell which routes its forward pass took. With this kind of "
            "checkpointing, run each batch's forward and backward inside its own `replay_routing`."
        )


def run_eagerly(function: Callable, /, *args: Any) -> Any:
    """Outside any compiled graph, which cannot see the checkpoints. `function` is first told whether it left one."""
    if torch.compiler.is_compiling():
        return _outside_graph(function, *args)
    return function(False, *args)


@disable_compile
def _outside_graph(function: Callable, /, *args: Any) -> Any:
    return function(True, *args)


@contextmanager
def recording_into(tapes: Mapping[str, Tape], recording: dict[str, Tensor]) -> Iterator[None]:
    earlier = {tape: (tape.name, tape.recording) for tape in tapes.values()}
    for name, tape in tapes.items():
        tape.name = name
        tape.recording = recording
        tape.has_been_used = True
    try:
        yield
    finally:
        for tape, state in earlier.items():
            tape.name, tape.recording = state


@contextmanager
def playing_from(tapes: Mapping[str, Tape], recording: Mapping[str, Tensor]) -> Iterator[None]:
    earlier = {tape: (tape.playing, tape.start) for tape in tapes.values()}
    start = Start.here()
    for name, tape in tapes.items():
        if tape.recording is None:
            tape.name = name
        tape.playing = recording[name]
        tape.start = start
        tape.has_been_used = True
    try:
        yield
    finally:
        for tape, state in earlier.items():
            tape.playing, tape.start = state
            tape.played_until = next_sequence_nr()
