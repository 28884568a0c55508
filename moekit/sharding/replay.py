"""`record_routing` and `replay_routing` around a call that gives each rank and micro-batch some of the batch's rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.router.replay import Tape


class Place(NamedTuple):
    """A micro-batch's, on this rank."""

    number: int
    num_microbatches: int
    rows: range
    whole: torch.Size  # the batch's rows and their length


@contextmanager
def at_place(tapes: list[Tape], place: Place) -> Iterator[None]:
    with ExitStack() as stack:
        for tape in tapes:
            if tape.playing is not None:
                stack.enter_context(_playing_own_rows(tape, tape.playing, place))
            if tape.recording is not None and place.number:
                stack.enter_context(_stacking(tape, tape.recording, place))
        yield


@contextmanager
def _playing_own_rows(tape: Tape, ids: Tensor, place: Place) -> Iterator[None]:
    """Any other shape than these two is taken to be one call's, and the router checks it."""
    num_rows = place.whole[0]
    length = place.whole[1:].numel()
    if ids.shape[:-1].numel() == num_rows * length:
        tape.playing = ids.reshape(num_rows, length, ids.shape[-1])[place.rows.start : place.rows.stop].flatten(0, 1)
    elif ids.shape[:-1] == (place.num_microbatches, len(place.rows) * length):
        tape.playing = ids[place.number]
    try:
        yield
    finally:
        tape.playing = ids


@contextmanager
def _stacking(tape: Tape, recording: dict[str, Tensor], place: Place) -> Iterator[None]:
    """The first micro-batch has left [T, k] in `recording`, and the later ones make that [M, T, k]."""
    own: dict[str, Tensor] = {}
    tape.recording = own
    try:
        yield
    finally:
        tape.recording = recording
    for name, ids in own.items():
        earlier = recording[name].reshape(place.number, *ids.shape)
        recording[name] = torch.cat([earlier, ids[None]])
