"""Timing steps as a training loop runs them: one behind another, with the host free to run ahead of the device."""

import statistics
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import torch

from moekit.cli.bench.ranks import Rank

BURST_STEPS = 8  # few, since CUDA makes the host wait once its queue of launches is full


class Burst(NamedTuple):
    """Both are for one step, on the slowest rank."""

    seconds: float  # from the end of one step to the end of the next
    host_seconds: float  # until the call returns, which includes any wait for the device


def time_burst(step: Callable[[], object], rank: Rank) -> Burst:
    """Queue `BURST_STEPS` steps, and wait only after the last."""
    rank.start_together()
    step()  # not counted: it finds the device idle, and gives it work for the next to queue behind
    stop_clock = _start_clock(rank.device)
    host_times = []
    for _ in range(BURST_STEPS):
        start = perf_counter()
        step()
        host_times.append(perf_counter() - start)
    bursts = rank.gather(Burst(stop_clock() / BURST_STEPS, statistics.median(host_times)))
    return Burst(max(each.seconds for each in bursts), max(each.host_seconds for each in bursts))


def _start_clock(device: torch.device) -> Callable[[], float]:
    """Returns the function that stops it and gives the seconds. A GPU's clock starts and stops in its queue."""
    if device.type != "cuda":
        started = perf_counter()
        return lambda: perf_counter() - started
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()

    def stop() -> float:
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return stop
