"""Ratios, tables and verdicts, from figures that are written down here."""

from dataclasses import replace

import pytest

from benchmarks import gpu_targets, targets
from benchmarks.verdicts import table_line
from moekit.cli.bench.report import as_text
from moekit.cli.bench.results import Figures, Kernel, Profile, Replay, Result, Row, Steady, add_ratios
from moekit.cli.bench.workloads import PRESETS, Workload, make_workload
from moekit.io.messages import RunError

pytestmark = pytest.mark.any_version


def result_with(moekit_seconds, *others):
    def row(name, role, forward, both):
        return Row(name, role, "ok", None, Figures(forward, forward, 3, 1.5), Figures(both, both, 3, 2, 2**30), 2**20)

    rows = [
        row("moekit-cpu", "moekit", 0.1, moekit_seconds),
        row("megatron-sequential", "baseline", 0.15, 3.0),
        row("transformers", "baseline", 0.4, 2.0),
        row("liger", "peer", 0.05, 0.9),
        row("bmm", "bound", 0.04, 0.8),
        *others,
    ]
    add_ratios(rows)
    return Result(Workload("paper", 4, 8, 16, 4, 2), "cpu", 2, 1.0, rows)


def judged(name, *results):
    (target,) = targets.select([name])
    return [(verdict.measured, verdict.met) for verdict in targets.verdicts(target, list(results))]


def test_the_table_compares_with_the_faster_baseline_of_each_pass():
    lines = as_text(result_with(1.0, Row("sonicmoe", "peer", "failed", "[red]ran out\x1b"))).splitlines()
    (ours,) = (line.split() for line in lines if line.startswith("moekit-cpu"))
    assert ours[1:] == ["100", "1.50", "1.50×", "1,000", "2.00", "2.00×", "0.80", "1.00", "1,024"]
    assert lines[-1].split(maxsplit=1) == ["sonicmoe", r"failed: [red]ran out\x1b"]


def test_the_steady_state_has_ratios_of_its_own_and_says_why_a_graph_is_lacking():
    result = result_with(1.0)
    assert "steady state" not in as_text(result)
    for row, seconds in zip(result.rows, (0.5, 1.5, 2.0, 0.7, 0.45), strict=True):
        row.forward.steady = Steady(seconds / 10, 0.002, 24, 3.0)
        row.with_backward.steady = Steady(seconds, 0.004, 24, 4.0)
    add_ratios(result.rows)
    ours, stock, transformers = result.rows[:3]
    ours.forward.replay = transformers.forward.replay = Replay(0.04)
    ours.with_backward.replay = Replay(0.48)
    stock.forward.replay = stock.with_backward.replay = transformers.with_backward.replay = Replay(reason="it waits")

    lines = [" ".join(line.split()) for line in as_text(result).splitlines()]
    assert "moekit-cpu 50.0 2.00 40.0 500 4.00 480 4.00 3.00× 0.90" in lines
    assert "megatron-sequential 150 2.00 - 1,500 4.00 - 4.00 1.00× 0.30" in lines
    assert lines[-2:] == ["megatron-sequential no graph: it waits", "transformers no graph with backward: it waits"]
    assert ours.with_backward.speedup == 2


def test_a_table_of_kernels_adds_up_those_that_get_no_line():
    result = result_with(1.0)
    long_name = "void at::native::(anonymous namespace)::fill<" + "[red]" * 30
    small = [Kernel(f"small{number}", 1, 0.001) for number in range(20)]
    result.rows[0].forward.profile = Profile([Kernel("_up", 1, 0.003), Kernel("only_forward", 1, 0.001)])
    result.rows[0].with_backward.profile = Profile([Kernel("_up", 2, 0.05), Kernel(long_name, 0.5, 0.03), *small])

    lines = [line.split() for line in as_text(result).splitlines()[-22:]]
    assert lines[0] == ["_up", "1", "3.00", "75%", "2", "50.0", "50%"]
    assert lines[1] == ["fill<" + "[red]" * 12 + "[red...", "-", "-", "-", "0.5", "30.0", "30%"]
    assert lines[-2] == ["3", "more", "1", "1.00", "25%", "2", "2.00", "2%"]
    assert lines[-1] == ["all", "2", "4.00", "100%", "22.5", "100", "100%"]


def test_targets_are_met_and_missed():
    assert judged("fine-64-fp32", result_with(1.0)) == [("2.000", True), ("0.800", True)]
    assert judged("fine-64-fp32", result_with(1.6)) == [("1.250", False), ("0.500", False)]
    assert judged("coarse-bf16", result_with(1.0)) == [("2.000", True), ("0.800", False)]
    assert judged("decode-coarse-fp32", result_with(1.0)) == [("0.500", False)]
    assert judged("scaling", result_with(1.0), result_with(12.0))[0] == ("12.000", False)


def test_a_target_without_its_baseline_is_not_measured():
    result = result_with(1.0)
    result.rows[2] = replace(result.rows[2], status="missing", reason="not installed")
    assert judged("fine-64-fp32", result) == [("transformers missing: not installed", None)]


def on_a_gpu(preset, duty, replay, **milliseconds):
    """The single steps and the forward passes all take a second, so only the queued steps can give the ratios."""
    rows = [
        Row(name, "peer", "ok", None, Figures(1, 1, 3, 1), Figures(1, 1, 3, 1, steady=Steady(each / 1000, 1, 24, 1)))
        if each
        else Row(name, "peer", "missing", "not | installed")
        for name, each in ({"moekit-triton": 4} | milliseconds).items()
    ]
    rows[0].with_backward.replay = replay
    return Result(make_workload(preset, "cuda", duty=duty), "cuda", 1, 1.0, rows)


def test_each_gpu_target_is_met_missed_or_not_measured():
    times = {"sonicmoe": 4.4, "transformers": 5.6, "liger": None, "bmm": 3.5}
    result = on_a_gpu("olmoe", "plain", Replay(0.0037), **times)
    assert [table_line("x", None, verdict) for verdict in gpu_targets.judge(result)] == [
        "| x |  | Speed-up over SonicMoE | 1.100 | ≥ 1.00 | met |",
        "| x |  | Speed-up over transformers | 1.400 | ≥ 1.50 | **missed** |",
        "| x |  | Speed-up over Liger | liger missing: not / installed | ≥ 1.25 | not measured |",
        "| x |  | Share of the bound | 0.875 | ≥ 0.85 | met |",
        "| x |  | Queued step over graph replay | 1.081 | ≤ 1.05 | **missed** |",
    ]
    result = on_a_gpu("olmoe", "megatron", Replay(reason="it waits"), **times)
    assert [verdict[1:] for verdict in gpu_targets.judge(result)] == [
        ("1.100", "≥ 1.15", False),
        ("no graph: it waits", "≤ 1.05", None),
    ]


def test_make_bench_judges_every_preset_on_a_gpu():
    theirs = [each for each in targets.all_targets() if each.judge is gpu_targets.judge]
    assert {each.workloads[0].name for each in theirs if not each.workloads[0].as_megatron} == set(PRESETS)
    assert {(each.device, each.workloads[0].dtype, each.graphs) for each in theirs} == {("cuda", "bf16", True)}


def test_a_target_that_cannot_fit_is_not_measured():
    (target,) = targets.select(["held"])
    target = replace(target, workloads=(replace(target.workloads[0], tokens=10**12),))
    ((_, reason),) = targets.measure([target], seconds=0)
    (verdict,) = targets.verdicts(target, reason)
    assert verdict.outcome == "not measured"
    assert "needs at least" in verdict.measured


def test_targets_are_selected_by_name_or_part():
    assert [each.name for each in targets.select(["fine-128", "held"])] == ["fine-128-fp32", "fine-128-bf16", "held"]
    with pytest.raises(RunError, match="no target 'fin'"):
        targets.select(["fin"])
