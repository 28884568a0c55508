"""`moekit bench` and its Python entry points, on real ranks."""

import json
import os
from dataclasses import replace

import pytest

from moekit.cli.bench.contenders import CONTENDERS, choose_contenders
from moekit.cli.bench.launch import run
from moekit.cli.bench.results import Replay
from moekit.cli.bench.workloads import Workload
from tests.environment import needs
from tests.integration.commands import MOEKIT, finish, start
from tests.integration.forked import run_moekit
from tests.integration.quick_ranks import launch_forks
from tests.unit_tests.cli.bench import flawed, simulated_graphs

pytestmark = pytest.mark.any_version

SMALL = Workload("small", tokens=24, hidden_size=32, expert_size=16, experts=4, top_k=4)
# A rank collects its garbage before each size and profile, and would walk all of Megatron each time.
COLLECT_ONLY_NEW_OBJECTS = """
import gc

gc.set_threshold(100_000)
gc.callbacks.append(lambda phase, info: phase == "stop" and info["generation"] == 2 and gc.freeze())
"""


@pytest.mark.slow
@needs("megatron-core", "transformers", "matplotlib")
def test_two_ranks_give_a_table_json_and_a_chart(tmp_path):
    """With top-4 of 4 experts every token visits both ranks, so the traffic can be worked out."""
    shape = ["-T", 24, "-H", 32, "-F", 16, "-E", 4, "-k", 4, "--ep", 2, "--device", "cpu", "--seconds", 0]
    files = ["--json", tmp_path / "out.json", "--chart", tmp_path / "out.png"]
    variants = ["--overlap-chunks", 3, "--batch-invariant-mode", "--moe-ep-invariant-combine"]
    (tmp_path / "sitecustomize.py").write_text(COLLECT_ONLY_NEW_OBJECTS)
    path = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    command = [*MOEKIT, "bench", *shape, *files, "--steady", "--kernels", *variants]
    status, out, err = finish(start(*command, environment=path))
    assert (status, err) == (0, "")
    assert all(f"\n{each.name} " in out for each in CONTENDERS)
    assert "\nmoekit-3-chunks " in out
    assert "\nFastest with backward: overlap_chunks=" in out
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")

    document = json.loads((tmp_path / "out.json").read_text())
    assert document["format"] == 1
    assert {"moekit", "torch", "megatron-core"} <= set(document["machine"]["versions"])
    (result,) = document["results"]
    assert Workload(**result["workload"]) == replace(SMALL, name="custom", ep=2)
    rows = {row["name"]: row for row in result["rows"]}
    assert "no expert parallelism" in rows["transformers"]["reason"]
    assert rows["megatron-sequential"]["with_backward"]["speedup"] == 1
    assert rows["bmm"]["with_backward"]["share_of_bound"] == 1
    assert rows["megatron-sequential"]["with_backward"]["steady"]["speedup"] == 1
    assert rows["moekit-cpu"]["forward"]["replay"] is None
    for name in ("moekit-batch-invariant", "moekit-ep-invariant"):
        assert 0 < rows[name]["held_bytes"] <= rows["moekit-cpu"]["held_bytes"]
    for name in ("moekit-cpu", "megatron-sequential"):
        assert "c10d::alltoall_base_" in [each["name"] for each in rows[name]["forward"]["profile"]["kernels"]]
    assert "\nsteady state " in out
    assert "\naten::bmm " in out

    # Each of two ranks sends these fp32 rows out and back, and in backward their gradients.
    one_trip = 2 * 24 * 32 * 4
    for name, copies in (("moekit-cpu", 1), ("megatron-sequential", 2)):
        forward, both = (rows[name][kind]["sent_bytes"] for kind in ("forward", "with_backward"))
        small_items = forward - 2 * copies * one_trip  # ids, weights and counts
        assert 0 < small_items <= 2 * (24 * 4 * 12 + 64)
        assert 0 < both - forward - 2 * copies * one_trip <= small_items
    # Stock sends a weight with each of its 48 rows, and its 4 counts once.
    assert rows["megatron-sequential"]["with_backward"]["sent_bytes"] == 8 * one_trip + 2 * (2 * 48 * 4 + 4 * 8)


@pytest.mark.slow
def test_a_killed_contender_costs_one_row_and_a_broken_install_another(tmp_path, monkeypatch):
    (tmp_path / "megatron.py").write_text("raise OSError('a library is absent')")
    monkeypatch.syspath_prepend(tmp_path)
    contenders = [flawed.contender(flawed.is_killed_at_one_token), *choose_contenders(["megatron-sequential", "bmm"])]
    first, second = run([replace(SMALL, tokens=1), SMALL], contenders, "cpu", seconds=0)
    assert [row.status for row in first.rows] == ["failed", "missing", "ok"]
    assert [row.status for row in second.rows] == ["ok", "missing", "ok"]
    assert first.rows[0].reason.startswith("killed by SIGKILL")
    assert first.rows[1].reason == "megatron-core cannot be imported: OSError: a library is absent"

    # x, Z, and for each of the 96 routes and 96 logits a few indices and scores.
    essentials = 4 * (24 * 32 + 96 * 2 * 16)
    assert essentials <= second.rows[0].held_bytes <= essentials + 96 * 48


@pytest.mark.slow
@needs("megatron-core", "transformers")
def test_the_preset_of_one_rank_s_share_runs_as_megatron_does(tmp_path, monkeypatch):
    monkeypatch.setattr("moekit.cli.bench.launch.launch", launch_forks)
    shape = ["qwen3-30b-a3b-ep8", "-T", 24, "-H", 32, "-F", 16, "--device", "cpu", "--seconds", 0]
    status, out, err = run_moekit("bench", *shape, "--json", tmp_path / "out.json")
    assert (status, err) == (0, "")
    assert "E=16 k=8, fp32, balanced, as Megatron runs it" in out
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["workload"]["duty"] == "megatron"
    measured = [row["name"] for row in result["rows"] if row["status"] == "ok"]
    assert measured == ["moekit-cpu", "moekit-grouped_mm", "megatron-sequential", "transformers", "bmm"]


def test_a_broken_capture_costs_one_figure_and_new_ranks_measure_the_rest(monkeypatch):
    """In the simulation, as on a GPU, no capture succeeds in a process after one has failed."""
    monkeypatch.setattr("moekit.cli.bench.launch.launch", launch_forks)
    contenders = [simulated_graphs.contender(kind) for kind in (simulated_graphs.WaitsUnseen, simulated_graphs.Plain)]
    contenders.insert(0, flawed.contender(flawed.is_killed_at_one_token))
    (result,) = run([replace(SMALL, tokens=1)], contenders, "cpu", seconds=0, graphs=True)
    killed, broken, plain = result.rows
    assert (killed.status, broken.status, plain.status) == ("failed", "ok", "ok")
    for figures in (broken.forward, broken.with_backward):
        assert figures.replay == Replay(reason="RuntimeError: operation not permitted when stream is capturing")
    for figures in (plain.forward, plain.with_backward):
        assert figures.replay.reason is None
        assert figures.replay.seconds is not None


@pytest.mark.slow
def test_running_out_of_memory_on_one_rank_strands_no_other(monkeypatch):
    monkeypatch.setattr("moekit.cli.bench.launch.launch", launch_forks)
    contenders = [flawed.contender(flawed.asks_for_too_much_on_the_last_rank), *choose_contenders(["bmm"])]
    (result,) = run([replace(SMALL, ep=2)], contenders, "cpu", seconds=0)
    assert [(row.status, row.reason) for row in result.rows] == [("failed", "ran out of memory"), ("ok", None)]
