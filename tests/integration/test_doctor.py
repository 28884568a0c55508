"""`moekit doctor`, on the GPU if there is one."""

import os
import sys

import pytest
import torch
from typer.testing import CliRunner

from moekit.cli import app
from moekit.cli.doctor import checks, launch
from moekit.io.messages import RunError
from tests.environment import needs
from tests.integration import commands, flawed_checks


@pytest.mark.slow
@needs("transformers")
def test_a_healthy_machine_without_megatron(tmp_path, monkeypatch):
    (tmp_path / "megatron.py").write_text("raise ImportError('hidden by this test')")
    monkeypatch.setitem(commands.ENVIRONMENT, "PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    lines = commands.succeed(*commands.MOEKIT, "doctor").splitlines()
    for name in checks.all_checks(torch.device("cpu")):
        (line,) = (each for each in lines if name in each)
        needs_gpu = "sync" in name or "CUDA" in name
        assert line.startswith("not run" if needs_gpu and not torch.cuda.is_available() else "ok")
    timed = {line.split()[0] for line in lines if "×" in line}
    assert {"moekit-cpu", "moekit-grouped_mm", "transformers", "bmm"} <= timed
    assert lines[-1] == "Nothing failed."


def test_a_wrong_gradient_a_drift_and_a_crash_each_cost_one_line(monkeypatch):
    monkeypatch.setattr(launch, "all_checks", flawed_checks.all_checks)
    result = CliRunner().invoke(app, ["doctor", "--device", "cpu", "--no-bench"])
    values, bits, crash, last = result.output.splitlines()[-4:]
    assert "result 4 of the layer is off" in values
    assert "result 4 of the repeated step is off" in bits
    assert "ended with status 9" in crash
    assert last.startswith("ok")
    with pytest.raises(RunError, match="3 failed: values; bits; crash"):
        raise result.exception


def test_checks_that_run_out_of_time_have_failed():
    assert {finding[1:3] for finding in launch.examine("cpu", seconds=0)} == {("FAILED", "time ran out")}
