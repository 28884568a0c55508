"""The targets for an H100 or H200, which `make bench` and `make gpu-report` both judge.

Each is for a queued step in bf16, forward and backward, with all contenders side by side in one run.
This module does not import torch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.verdicts import NotMeasured, Verdict, at_least, at_most, measured
from moekit.cli.bench.results import Result
from moekit.cli.bench.workloads import DUTIES, PRESETS, Workload, make_workload

RIVALS = ("transformers", "liger", "sonicmoe", "bmm")
# Those that matter most come first, since a short run may not reach the rest.
ORDER = tuple(dict.fromkeys(("qwen3-30b-a3b", "qwen3-30b-a3b-ep8", "sonicmoe", "olmoe", *PRESETS)))


class Goal(NamedTuple):
    quantity: str
    read: Callable[[Result], float]
    bound: float
    is_upper_bound: bool = False


def workloads() -> list[Workload]:
    """Every preset with both duties. With `main_grad`, DeepSeek-V3's 256 experts leave no room for a peer."""
    every = [make_workload(name, "cuda", duty=duty) for name in ORDER for duty in DUTIES]
    return [each for each in every if not (each.name == "deepseek-v3" and each.as_megatron)]


def name_of(workload: Workload) -> str:
    return f"gpu-{workload.name}{'-megatron' * workload.as_megatron}"


def goals(workload: Workload) -> Iterator[Goal]:
    yield Goal("Speed-up over SonicMoE", partial(_speed_over, "sonicmoe"), 1.15 if workload.as_megatron else 1.0)
    if not workload.as_megatron:
        yield Goal("Speed-up over transformers", partial(_speed_over, "transformers"), 1.5)
        yield Goal("Speed-up over Liger", partial(_speed_over, "liger"), 1.25)
        yield Goal("Share of the bound", partial(_speed_over, "bmm"), 0.85)
    if workload.tokens == 8192:
        yield Goal("Queued step over graph replay", _queued_over_replay, 1.05, is_upper_bound=True)


def judge(result: Result) -> Iterator[Verdict]:
    """A contender that has no figures costs only the verdicts that need them."""
    for goal in goals(result.workload):
        try:
            yield (at_most if goal.is_upper_bound else at_least)(goal.quantity, goal.read(result), goal.bound)
        except NotMeasured as error:
            yield not_measured(goal, str(error))


def not_measured(goal: Goal, reason: str) -> Verdict:
    return Verdict(goal.quantity, reason, f"{'≤' if goal.is_upper_bound else '≥'} {goal.bound:.2f}", None)


def _speed_over(rival: str, result: Result) -> float:
    ours = measured(result).with_backward.steady
    return measured(result, rival).with_backward.steady.seconds / ours.seconds


def _queued_over_replay(result: Result) -> float:
    ours = measured(result).with_backward
    if ours.replay is None or ours.replay.seconds is None:
        raise NotMeasured(f"no graph: {ours.replay.reason if ours.replay else 'none was captured'}")
    return ours.steady.seconds / ours.replay.seconds
