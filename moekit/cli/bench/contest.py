"""One workload on one rank: build each contender, check it, time all in turn, then measure memory and traffic."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch

from moekit.cli.bench import meters
from moekit.cli.bench.contenders.base import Contender, Entrant, Layer, Unavailable
from moekit.cli.bench.meters import BURST_STEPS, Burst, time_burst
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.reference import Reference
from moekit.cli.bench.results import Figures, Result, Row, Steady, add_ratios
from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import Rank
from moekit.io.messages import one_line

LEAST_ROUNDS = 3
_LEAST_TURN = 0.02  # seconds. Shorter steps repeat

Sample = TypeVar("Sample")


class Contest:
    """`announce` is told whose code is about to run, so that a crash can be put down to it, and "" afterwards."""

    def __init__(self, workload: Workload, rank: Rank, announce: Callable[[str], object] = lambda name: None) -> None:
        self.workload = workload
        self.rank = rank
        self._announce = announce
        self.problem = Problem(workload, rank)
        self.reference = Reference(self.problem)
        self._entrants: dict[str, Entrant] = {}

    def run(
        self, contenders: Sequence[Contender], seconds: float, steady: bool = False, crashes: Mapping[str, str] = {}
    ) -> Result:
        """Timing lasts for `seconds`, or for `LEAST_ROUNDS` rounds if those take longer.

        With `steady`, half of that time goes to steps that are queued one behind another. A contender that is named in
        `crashes` is not built, and has failed for that reason.
        """
        rows = [
            Row(each.name, each.role, "failed", crashes[each.name]) if each.name in crashes else self.admit(each)
            for each in contenders
        ]
        forward = self._measure(training=False, seconds=seconds / 4, steady=steady)
        with_backward = self._measure(training=True, seconds=3 * seconds / 4, steady=steady)
        for row in rows:
            row.forward = forward.get(row.name)
            row.with_backward = with_backward.get(row.name)
            if isinstance(layer := self._entrants.get(row.name), Layer):
                self._add_sizes(row, layer)  # after all timing, since the meters disturb the allocator
        self._entrants.clear()
        add_ratios(rows)
        threads = torch.get_num_threads()
        return Result(self.workload, self.rank.device.type, threads, self.reference.busiest_expert, rows)

    def admit(self, contender: Contender) -> Row:
        """Build a contender and check its results, which also warms it up, and lets it tune itself."""
        name = contender.name
        role = contender.role
        self._announce(name)
        try:
            entrant = contender.build(self.problem)
        except Unavailable as error:
            self._announce("")
            return Row(name, role, "missing", one_line(error))
        self._entrants[name] = entrant

        fault = None
        for training in (True, False):
            with self._running(name, training):
                found = entrant.check(partial(entrant.fresh_step, training), training, self.reference)
            fault = fault or found
        if fault := self.rank.first_reason(fault):
            del self._entrants[name]
            return Row(name, role, "wrong", fault)
        return Row(name, role)

    def _measure(self, training: bool, seconds: float, steady: bool) -> dict[str, Figures]:
        if steady:
            seconds /= 2
        found = {}
        for name, times in self._take_turns(self._single_steps, training, seconds).items():
            median = statistics.median(times)
            found[name] = Figures(median, min(times), len(times), self._tflops(name, training, median))
        if steady:
            for name, bursts in self._take_turns(self._bursts, training, seconds).items():
                median = statistics.median(burst.seconds for burst in bursts)
                host = statistics.median(burst.host_seconds for burst in bursts)
                steps = BURST_STEPS * len(bursts)
                found[name].steady = Steady(median, host, steps, self._tflops(name, training, median))
        return found

    def _take_turns(
        self, take_samples: Callable[[Entrant, bool], list[Sample]], training: bool, seconds: float
    ) -> dict[str, list[Sample]]:
        """Each round gives everyone a turn, so a machine's changing speed affects all alike."""
        samples: dict[str, list[Sample]] = {name: [] for name in self._entrants}
        order = list(samples)
        rounds = 0
        deadline = time.monotonic() + seconds
        while order and (rounds < LEAST_ROUNDS or all(self.rank.gather(time.monotonic() < deadline))):
            for name in order:
                with self._running(name, training) as entrant:
                    samples[name] += take_samples(entrant, training)
            order = order[1:] + order[:1]
            rounds += 1
        return samples

    def _single_steps(self, entrant: Entrant, training: bool) -> list[float]:
        self._time_step(entrant, training)  # in training a step follows its like, not another's
        times = [self._time_step(entrant, training)]
        while sum(times) < _LEAST_TURN:
            times.append(self._time_step(entrant, training))
        return times

    def _time_step(self, entrant: Entrant, training: bool) -> float:
        entrant.clear_gradients()
        self.rank.start_together()
        start = time.perf_counter()
        entrant.step(training)
        self.rank.finish_work()
        return max(self.rank.gather(time.perf_counter() - start))

    def _bursts(self, entrant: Entrant, training: bool) -> list[Burst]:
        return [time_burst(partial(entrant.fresh_step, training), self.rank)]

    def _tflops(self, name: str, training: bool, seconds: float) -> float:
        matrix_size = self.workload.hidden_size * self.workload.expert_size
        return (18 if training else 6) * self._entrants[name].rows * matrix_size / seconds / 1e12

    def _add_sizes(self, row: Row, layer: Layer) -> None:
        with self._running(row.name, training=True):
            row.held_bytes = max(self.rank.gather(meters.held_bytes(layer.forward, layer.x, layer.module.parameters())))
        for training, figures in row.by_training().items():
            step = partial(layer.step, training)
            with self._running(row.name, training):
                peaks = self.rank.gather(meters.peak_bytes(step, self.rank.device))
                figures.peak_bytes = max((peak for peak in peaks if peak is not None), default=None)
                if self.workload.ep > 1:
                    layer.clear_gradients()
                    figures.sent_bytes = sum(self.rank.gather(meters.sent_bytes(step)))

    @contextmanager
    def _running(self, name: str, training: bool) -> Iterator[Entrant]:
        entrant = self._entrants[name]
        self._announce(name)
        with torch.set_grad_enabled(training), entrant.active(training):
            yield entrant
        entrant.clear_gradients()
        self.rank.finish_work()
        self._announce("")
