import json

import pytest
from matplotlib.image import imread

from moekit.cli.report.training import write_report
from moekit.io.messages import RunError
from moekit.io.run_folder import append_metrics, claim, read_metrics

pytestmark = pytest.mark.any_version

EVEN, SKEWED = {"0": [5, 5, 5, 5], "3": [5, 5, 5, 5]}, {"0": [5, 5, 5, 5], "3": [0, 12, 4, 4]}


def make_run(folder, loads):
    with claim(folder, {}):
        pass
    for step, load in enumerate(loads, 1):
        append_metrics(folder, {"step": step, "loss": 10 / step, "aux_loss": 1.1, "tokens_per_expert": load})
    return folder


def test_dead_and_overloaded_experts_are_named(tmp_path):
    folder = make_run(tmp_path / r"cost $\x$ [red]", [EVEN] * 9 + [SKEWED])
    assert write_report(folder) == [
        "Loss 10.000 at step 1 and 1.000 at step 10.",
        "Dead experts (under 0.05× an even load): layer 3 expert 0 (0.00×).",
        "Overloaded experts (2× or more): layer 3 expert 1 (2.40×).",
        f"Report: {folder / 'report.png'}",
    ]
    assert imread(folder / "report.png").std() > 0.1


def test_only_the_end_of_the_run_is_judged(tmp_path):
    assert write_report(make_run(tmp_path, [SKEWED] * 9 + [EVEN]))[1].startswith("No dead or overloaded experts")


def test_many_dead_experts_are_counted(tmp_path):
    assert write_report(make_run(tmp_path, [{"0": [9] + [0] * 255}]))[1].endswith(", and 243 more.")


def test_a_run_with_losses_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n')
    assert write_report(tmp_path)[1] == "The run recorded no expert load."


def test_metrics_that_were_saved_again_or_cut_short(tmp_path):
    expected = read_metrics(make_run(tmp_path, [EVEN] * 3))
    path = tmp_path / "metrics.jsonl"
    path.write_bytes((path.read_text().replace("\n", "\r\n\r\n") + '{"step": 4, "lo').encode("utf-16"))
    assert read_metrics(tmp_path) == expected


def test_format_version_1_opens(tmp_path):
    """A folder as the first release wrote it. Later releases must open it too."""
    (tmp_path / "run.json").write_text('{"format": "moekit-run", "format_version": 1, "moekit": "0.1.0"}')
    (tmp_path / "metrics.jsonl").write_text(
        '{"step": 1, "loss": 5.5, "lr": 0.0003, "grad_norm": null, "aux_loss": 1.02, "z_loss": 4.4, '
        '"tokens_per_expert": {"0": [3, 5]}, "held_out_loss": 5.25, "seconds": 0.5}\n'
    )
    assert write_report(tmp_path)[:2] == [
        "Loss 5.500 at step 1 and 5.500 at step 1; last held-out loss 5.250.",
        "No dead or overloaded experts: loads are 0.75× to 1.25× an even load.",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format_version": 2}', "format version 2"),
        ("metrics.jsonl", "\n", "no steps yet"),
        ("metrics.jsonl", '{"step": 1, "lo\n{"step": 2, "loss": 1}\n', "line 1, column"),
        ("metrics.jsonl", '{"step": 1, "loss": "high"}\n', "line 1: expected numbers"),
        (
            "metrics.jsonl",
            "".join(
                json.dumps({"step": 1, "loss": 1, "tokens_per_expert": each}) + "\n" for each in (EVEN, {"0": [1]})
            ),
            "line 2: the layers or experts differ",
        ),
    ],
    ids=["newer", "empty", "broken", "wrong type", "other model"],
)
def test_bad_folders_are_explained(tmp_path, name, content, message):
    (make_run(tmp_path, [EVEN]) / name).write_text(content)
    with pytest.raises(RunError, match=message):
        write_report(tmp_path)


def test_a_folder_serves_one_run(tmp_path):
    with claim(tmp_path, {"first": True}), pytest.raises(RunError, match="still going"):
        claim(tmp_path, {"first": False}, resume=True).__enter__()
    with pytest.raises(RunError, match="is in use"):
        claim(tmp_path, {"first": False}).__enter__()
    assert json.loads((tmp_path / "run.json").read_text())["first"]
