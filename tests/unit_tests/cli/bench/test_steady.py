"""Queued steps, on a simulated GPU whose clocks are plain numbers."""

import pytest
import torch

from moekit.cli.bench import meters
from moekit.cli.launcher import Rank

pytestmark = pytest.mark.any_version


class Gpu:
    def __init__(self):
        self.now = 0.0  # on the host
        self.busy_until = 5.0  # with somebody else's work

    def launch(self, host_seconds, device_seconds):
        self.now += host_seconds
        self.busy_until = max(self.busy_until, self.now) + device_seconds

    def synchronize(self, device=None):
        self.now = max(self.now, self.busy_until)


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = max(gpu.now, gpu.busy_until)

        def synchronize(self):
            gpu.now = max(gpu.now, self.time)

        def elapsed_time(self, end):
            assert end.time <= gpu.now, "the event has not happened yet"
            return 1000 * (end.time - self.time)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", gpu.synchronize)
    monkeypatch.setattr(meters, "perf_counter", lambda: gpu.now)
    return gpu


@pytest.mark.parametrize(
    ("host", "device", "waits", "expected"),
    [(2, 7, False, (7, 2)), (7, 2, False, (7, 7)), (2, 7, True, (9, 9))],
    ids=["bound by the device", "bound by the host", "with a sync"],
)
def test_a_queued_step_costs_the_slower_of_host_and_device_unless_it_syncs(gpu, host, device, waits, expected):
    def step():
        gpu.launch(host, device)
        if waits:
            gpu.synchronize()

    assert meters.time_burst(step, Rank(torch.device("cuda"))) == pytest.approx(expected)


def test_on_a_cpu_all_time_is_the_hosts(gpu):
    assert meters.time_burst(lambda: gpu.launch(3, 0), Rank(torch.device("cpu"))) == (3, 3)
