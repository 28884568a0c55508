"""Where a step's time goes, by torch's profiler: to kernels on a GPU, and to ops on a CPU."""

from collections.abc import Iterable
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from moekit.cli.bench.contenders.base import Entrant
from moekit.cli.bench.ranks import Rank
from moekit.cli.bench.results import Kernel, Profile

_STEPS = 3


def profile_steps(entrant: Entrant, training: bool, rank: Rank) -> Profile:
    """This rank's kernels. On a GPU the profiler stays attached to the process, and slows every later launch."""
    on_gpu = rank.device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    entrant.fresh_step(training)  # which may compile
    rank.start_together()
    with profile(activities=activities, acc_events=True) as profiler:  # or torch 2.11 warns that it drops events
        for _ in range(_STEPS):
            entrant.fresh_step(training)
        rank.finish_work()
    return summarise(profiler.key_averages(), on_gpu, _STEPS)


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
