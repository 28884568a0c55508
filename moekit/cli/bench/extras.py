"""The measurements that can spoil a process for timing: graph replays and profiles.

They follow the contest, one at a time, and each fills a field of its result. So the result itself says which are
left, and after a crash new ranks can take it up from there.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.profiling import profile_steps
from moekit.cli.bench.reference import Reference
from moekit.cli.bench.replay import time_replay
from moekit.cli.bench.results import Figures, Profile, Replay, Result

Extra = Literal["replay", "profile"]  # the field of `Figures` that it fills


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
        for training, figures in ((False, row.forward), (True, row.with_backward))
        if figures is not None and getattr(figures, extra) is None
    ]


def carry_out(task: Task, contender: Contender, problem: Problem, reference: Reference) -> None:
    """The contender is built anew. One that has run may keep autograd nodes, which are tied to their first stream."""
    entrant = contender.build(problem)
    with torch.set_grad_enabled(task.training), entrant.turn(task.training):
        if task.extra == "replay":
            task.figures.replay = time_replay(entrant, task.training, problem.rank, reference)
        else:
            task.figures.profile = profile_steps(entrant, task.training, problem.rank)


def give_up(tasks: Sequence[Task], reason: str) -> None:
    """The first of `tasks` crashed. If that was forward, backward goes with it, since it would run forward too."""
    crashed = tasks[0]
    for task in tasks:
        if task.extra == crashed.extra and task.contender == crashed.contender:
            if task.extra == "replay":
                task.figures.replay = Replay(reason=reason)
            else:
                task.figures.profile = Profile(reason=reason)
