"""One workload on one rank: build each contender, check it, time all in turn, then measure memory and traffic."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from moekit.cli.bench import meters
from moekit.cli.bench.contenders.base import Contender, Entrant, Layer, Unavailable
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.ranks import Rank
from moekit.cli.bench.reference import Reference
from moekit.cli.bench.results import Figures, Result, Row, add_ratios
from moekit.cli.bench.workloads import Workload
from moekit.io.messages import one_line

LEAST_ROUNDS = 3
_LEAST_TURN = 0.02  # seconds. Shorter steps repeat


class Contest:
    """`announce` is told whose code is about to run, so that a crash can be put down to it, and "" afterwards."""

    def __init__(self, workload: Workload, rank: Rank, announce: Callable[[str], object] = lambda name: None) -> None:
        self.workload = workload
        self.rank = rank
        self._announce = announce
        self._problem = Problem(workload, rank)
        self._reference = Reference(self._problem)
        self._entrants: dict[str, Entrant] = {}

    def run(self, contenders: Sequence[Contender], seconds: float) -> Result:
        """Timing lasts for `seconds`, or for `LEAST_ROUNDS` rounds if those take longer."""
        rows = [self._admit(contender) for contender in contenders]
        forward = self._time(training=False, seconds=seconds / 4)
        with_backward = self._time(training=True, seconds=3 * seconds / 4)
        for row in rows:
            if row.status == "ok":
                row.held_bytes = self._held_bytes(row.name)
                row.forward = self._figures(row.name, forward[row.name], training=False)
                row.with_backward = self._figures(row.name, with_backward[row.name], training=True)
        add_ratios(rows)
        device = self.rank.device.type
        threads = torch.get_num_threads()
        return Result(self.workload, device, threads, self._reference.busiest_expert, rows)

    def _admit(self, contender: Contender) -> Row:
        """Build a contender and check its results, which also warms it up."""
        name = contender.name
        role = contender.role
        self._announce(name)
        try:
            entrant = contender.build(self._problem)
        except Unavailable as error:
            self._announce("")
            return Row(name, role, "missing", one_line(error))
        self._entrants[name] = entrant

        faults = []
        for training in (True, False):
            with self._turn(name, training):
                y = entrant.step(training)
                if isinstance(entrant, Layer) and training:
                    faults.append(self._reference.fault_in_training(y, entrant.x.grad, entrant.gradients()))
                elif isinstance(entrant, Layer):
                    faults.append(self._reference.fault_in_inference(y))
        if fault := next((fault for each in self.rank.gather(faults) for fault in each if fault), None):
            del self._entrants[name]
            return Row(name, role, "wrong", fault)
        return Row(name, role)

    def _time(self, training: bool, seconds: float) -> dict[str, list[float]]:
        """Each round gives everyone a turn, so a machine's changing speed affects all alike."""
        times: dict[str, list[float]] = {name: [] for name in self._entrants}
        order = list(times)
        rounds = 0
        deadline = time.monotonic() + seconds
        while order and (rounds < LEAST_ROUNDS or all(self.rank.gather(time.monotonic() < deadline))):
            for name in order:
                with self._turn(name, training) as entrant:
                    self._time_step(entrant, training)  # in training a step follows its like, not another's
                    turn = [self._time_step(entrant, training)]
                    while sum(turn) < _LEAST_TURN:
                        turn.append(self._time_step(entrant, training))
                times[name] += turn
            order = order[1:] + order[:1]
            rounds += 1
        return times

    def _time_step(self, entrant: Entrant, training: bool) -> float:
        entrant.clear_gradients()
        self.rank.finish_work()
        self.rank.gather(None)  # the ranks start together
        start = time.perf_counter()
        entrant.step(training)
        self.rank.finish_work()
        return max(self.rank.gather(time.perf_counter() - start))

    def _held_bytes(self, name: str) -> int | None:
        layer = self._entrants[name]
        if not isinstance(layer, Layer):
            return None
        with self._turn(name, training=True):
            return max(self.rank.gather(meters.held_bytes(layer.forward, layer.x, layer.module.parameters())))

    def _figures(self, name: str, times: list[float], training: bool) -> Figures:
        entrant = self._entrants[name]
        seconds = statistics.median(times)
        flops = (18 if training else 6) * entrant.rows * self.workload.hidden_size * self.workload.expert_size
        figures = Figures(seconds, min(times), len(times), flops / seconds / 1e12)
        if isinstance(entrant, Layer):
            step = partial(entrant.step, training)
            with self._turn(name, training):
                peaks = self.rank.gather(meters.peak_bytes(step, self.rank.device))
                figures.peak_bytes = max((peak for peak in peaks if peak is not None), default=None)
                if self.workload.ep > 1:
                    entrant.clear_gradients()
                    figures.sent_bytes = sum(self.rank.gather(meters.sent_bytes(step)))
        return figures

    @contextmanager
    def _turn(self, name: str, training: bool) -> Iterator[Entrant]:
        entrant = self._entrants[name]
        self._announce(name)
        with torch.set_grad_enabled(training), entrant.turn(training):
            yield entrant
        entrant.clear_gradients()
        self.rank.finish_work()
        self._announce("")
