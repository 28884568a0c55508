"""A step as a CUDA graph, whose replay takes the device's time and next to none of the host's."""

import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from moekit.cli.bench.contenders.base import Entrant
from moekit.cli.bench.ranks import Rank
from moekit.cli.bench.reference import Reference
from moekit.cli.bench.results import Replay
from moekit.cli.bench.steady import time_burst

_SYNC_WARNING = "called a synchronizing CUDA operation"  # torch's words
_BURSTS = 5


def time_replay(entrant: Entrant, training: bool, rank: Rank, reference: Reference) -> Replay:
    """If this raises, the process is of no more use: torch's stream and allocator may be left in mid-capture."""
    step = partial(entrant.fresh_step, training)

    # Whatever a first step sets up, such as cuBLAS's workspace, must exist for the stream that is captured.
    stream = torch.cuda.Stream()
    rank.finish_work()
    with torch.cuda.stream(stream):
        step()
        sync = _find_sync(step)
    rank.finish_work()
    if sync := rank.first_reason(sync):
        return Replay(reason=f"it waits for the GPU at {sync}")

    entrant.clear_gradients()
    graph, y = _capture(step, stream)

    def replay() -> Tensor:
        y.fill_(torch.nan)  # so that a graph which misses its work cannot pass on what was in that memory
        graph.replay()
        return y

    if fault := rank.first_reason(entrant.check(replay, training, reference)):
        return Replay(reason=f"in the replay {fault}")
    return Replay(statistics.median(time_burst(graph.replay, rank).seconds for _ in range(_BURSTS)))


def _find_sync(step: Callable[[], object]) -> str | None:
    """The first line that makes the host wait, which would break a capture. torch notices most of them.

    They warn and do not raise, so the step ends as usual and strands no other rank.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = (each for each in caught if _SYNC_WARNING in str(each.message))
    return next((f"{Path(each.filename).name}:{each.lineno}" for each in syncs), None)


def _capture(step: Callable[[], Tensor], stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """The graph, and the output that it writes to."""
    graph = torch.cuda.CUDAGraph()
    try:
        # In the default mode, a call to CUDA from an unrelated thread could break the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            y = step()
    except RuntimeError as error:
        raise error.__context__ or error from None  # ending a broken capture fails too, and hides what broke it
    return graph, y.detach()
