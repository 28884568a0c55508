"""The measurements after which a process's timings are unreliable: graph replays and profiles.

They follow the contest, one at a time, and each fills a field of its result. So the result itself says which are
left, and after a crash new ranks can take it up from there.
"""

import statistics
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from moekit.cli.bench.contenders.base import Contender, Entrant
from moekit.cli.bench.meters import time_burst
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.reference import Reference
from moekit.cli.bench.results import Figures, Kernel, Profile, Replay, Result
from moekit.cli.launcher import Rank

Extra = Literal["replay", "profile"]  # the field of `Figures` that it fills
_SYNC_WARNING = "called a synchronizing CUDA operation"  # torch's words
_REPLAY_BURSTS = 5
_PROFILED_STEPS = 3


class Task(NamedTuple):
    extra: Extra
    contender: str
    training: bool
    figures: Figures


def remaining(result: Result, extras: Sequence[Extra]) -> list[Task]:
    """In the order in which they run."""
    return [
        Task(extra, row.name, training, figures)
        for extra in extras
        for row in result.rows
        for training, figures in row.by_training().items()
        if getattr(figures, extra) is None
    ]


def carry_out(task: Task, contender: Contender, problem: Problem, reference: Reference) -> None:
    """The contender is built anew. One that has run may keep autograd nodes, which are tied to their first stream."""
    entrant = contender.build(problem)
    with torch.set_grad_enabled(task.training), entrant.active(task.training):
        if task.extra == "replay":
            task.figures.replay = time_replay(entrant, task.training, problem.rank, reference)
        else:
            task.figures.profile = profile_steps(entrant, task.training, problem.rank)


def give_up(tasks: Sequence[Task], reason: str) -> None:
    """The first of `tasks` crashed. If that was forward, backward goes with it, since it would run forward too."""
    crashed = tasks[0]
    outcome = Replay(reason=reason) if crashed.extra == "replay" else Profile(reason=reason)
    for task in tasks:
        if task.extra == crashed.extra and task.contender == crashed.contender:
            setattr(task.figures, task.extra, outcome)


def time_replay(entrant: Entrant, training: bool, rank: Rank, reference: Reference) -> Replay:
    """A step as a CUDA graph, whose replay takes the device's time and next to none of the host's.

    If this raises, the process is of no more use: torch's stream and allocator may be left in mid-capture.
    """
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
    return Replay(statistics.median(time_burst(graph.replay, rank).seconds for _ in range(_REPLAY_BURSTS)))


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


def profile_steps(entrant: Entrant, training: bool, rank: Rank) -> Profile:
    """This rank's kernels. On a GPU the profiler stays attached to the process, and slows every later launch."""
    on_gpu = rank.device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    entrant.fresh_step(training)  # which may compile
    rank.start_together()
    with profile(activities=activities, acc_events=True) as profiler:  # or torch 2.11 warns that it drops events
        for _ in range(_PROFILED_STEPS):
            entrant.fresh_step(training)
        rank.finish_work()
    return summarise(profiler.key_averages(), on_gpu, _PROFILED_STEPS)


def summarise(totals: Iterable[Any], on_gpu: bool, steps: int) -> Profile:
    """`totals` are the profiler's, one for each name, over all `steps`.

    No time counts twice. An op's leaves out the ops that it calls, and a named range only spans other events.
    """
    kernels = []
    for total in totals:
        if total.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not total.is_user_annotation:
            microseconds = total.self_device_time_total if on_gpu else total.self_cpu_time_total
            kernels.append(Kernel(total.key, total.count / steps, microseconds / 1e6 / steps))
    if not any(kernel.seconds for kernel in kernels):
        return Profile(
            reason="torch's profiler saw no kernel. On a GPU it needs CUPTI, which one tool at a time can use"
        )
    return Profile(sorted(kernels, key=lambda kernel: kernel.seconds, reverse=True))
