"""Graph replays and profiles: on the GPU if there is one, and with CUDA simulated."""

import re
from functools import partial

import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import EventList, FunctionEvent

from moekit.cli.bench import extras
from moekit.cli.bench.contenders import choose_contenders
from moekit.cli.bench.contenders.base import Contender
from moekit.cli.bench.contest import Contest
from moekit.cli.bench.extras import summarise
from moekit.cli.bench.launch import Job
from moekit.cli.bench.results import Figures, Kernel, Replay, Result, Row
from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import Rank
from tests.unit_tests.cli.bench import simulated_graphs

SMALL = Workload("small", tokens=48, hidden_size=32, expert_size=16, experts=8, top_k=2)


def measure(contender, extra, device="cpu"):
    """That extra's results for forward, and with backward."""
    contest = Contest(SMALL, Rank(torch.device(device)))
    result = contest.run([contender], seconds=0)
    for task in extras.remaining(result, [extra]):
        extras.carry_out(task, contender, contest.problem, contest.reference)
    assert not extras.remaining(result, [extra])
    (row,) = result.rows
    return getattr(row.forward, extra), getattr(row.with_backward, extra)


@pytest.mark.parametrize(
    ("kind", "captures", "reason"),
    [
        (simulated_graphs.Plain, 2, None),
        (simulated_graphs.Waits, 0, r"it waits for the GPU at simulated_graphs\.py:\d+"),
        (simulated_graphs.EscapesTheCapture, 2, "in the replay the output .*is off by nan.*"),
    ],
)
def test_only_a_replay_that_is_right_is_timed(kind, captures, reason):
    cuda = simulated_graphs.SimulatedCuda()
    with cuda.installed():
        replays = measure(Contender("simulated", "peer", partial(kind, cuda=cuda)), "replay")
    assert (cuda.captures, cuda.sync_debug_mode) == (captures, "default")
    for replay in replays:
        assert (replay.seconds is None) == (reason is not None)
        assert re.fullmatch(reason, replay.reason) if reason else replay.reason is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_triton_is_captured_and_profiled_and_the_cpu_back_end_waits():
    triton, cpu = (choose_contenders([name])[0] for name in ("moekit-triton", "moekit-cpu"))
    assert all(replay.reason.startswith("it waits for the GPU") for replay in measure(cpu, "replay", "cuda"))
    assert [replay.reason for replay in measure(triton, "replay", "cuda")] == [None, None]
    forward, both = ([each.name for each in profile.kernels] for profile in measure(triton, "profile", "cuda"))
    assert any("weight_gradient" in name for name in both)
    assert not any("weight_gradient" in name for name in forward)


def test_a_profile_counts_the_calls_of_one_step():
    (bound,) = choose_contenders(["bmm"])
    for profile, gemms in zip(measure(bound, "profile"), (2, 6), strict=True):
        assert [each.calls for each in profile.kernels if each.name == "aten::bmm"] == [gemms]


def test_no_time_in_a_profile_counts_twice():
    """Two steps, as torch records them. Each has an op within an op, two kernels, and a named range over all."""
    spans = [
        ("range", DeviceType.CPU, 0, 90),
        ("aten::linear", DeviceType.CPU, 1, 11),
        ("aten::mm", DeviceType.CPU, 2, 9),
        ("range", DeviceType.CUDA, 20, 80),
        ("fill", DeviceType.CUDA, 20, 25),
        ("gemm", DeviceType.CUDA, 30, 80),
    ]
    events = EventList(use_device="cuda")
    for offset in (0, 100):
        for name, device, start, end in spans:
            kind = {"device_type": device, "is_user_annotation": name == "range", "use_device": "cuda", "stack": []}
            events.append(FunctionEvent(len(events), name, 1, offset + start, offset + end, **kind))
    events._build_tree()
    totals = events.key_averages()

    def kernel(name, microseconds):
        return Kernel(name, 1, pytest.approx(microseconds / 1e6))

    assert summarise(totals, on_gpu=True, steps=2).kernels == [kernel("gemm", 50), kernel("fill", 5)]
    assert summarise(totals, on_gpu=False, steps=2).kernels == [kernel("aten::mm", 7), kernel("aten::linear", 3)]
    only_ops = [each for each in totals if each.device_type == DeviceType.CPU]
    assert "saw no kernel" in summarise(only_ops, on_gpu=True, steps=2).reason


def test_a_crash_with_backward_leaves_forward_and_all_other_extras():
    rows = [Row(name, "peer", "ok", None, Figures(1, 1, 3, 1), Figures(2, 2, 3, 1)) for name in "ab"]
    result = Result(SMALL, "cuda", 1, 1.0, [*rows, Row("c", "peer", "missing", "not installed")])
    rows[0].forward.replay = Replay(0.5)
    extras.give_up(extras.remaining(result, ["replay", "profile"]), "crashed")
    assert (rows[0].forward.replay, rows[0].with_backward.replay) == (Replay(0.5), Replay(reason="crashed"))
    left = [(task.extra, task.contender) for task in extras.remaining(result, ["replay", "profile"])]
    assert left == [("replay", "b")] * 2 + [("profile", "a")] * 2 + [("profile", "b")] * 2


@pytest.mark.parametrize(
    ("device", "extra", "workloads"), [("cuda", "profile", 1), ("cuda", "replay", 2), ("cpu", "profile", 2)]
)
def test_ranks_that_have_profiled_a_gpu_time_nothing_more(device, extra, workloads):
    assert len(Job([SMALL, SMALL], [], device, 0, False, [extra]).next_batch()) == workloads
