"""`moekit doctor`, on the GPU if there is one."""

import pytest
import torch
from typer.testing import CliRunner

from moekit.cli import app
from moekit.cli.doctor import checks, launch
from moekit.io.messages import RunError
from tests.integration import commands


@pytest.mark.slow
def test_a_healthy_machine_without_megatron(tmp_path, monkeypatch):
    (tmp_path / "megatron.py").write_text("raise ImportError('hidden by this test')")
    monkeypatch.setitem(commands.ENVIRONMENT, "PYTHONPATH", str(tmp_path))
    lines = commands.succeed(*commands.MOEKIT, "doctor").splitlines()
    for name in checks.all_checks(torch.device("cpu")):
        (line,) = (each for each in lines if name in each)
        needs_gpu = "sync" in name or "CUDA" in name
        assert line.startswith("not run" if needs_gpu and not torch.cuda.is_available() else "ok")
    timed = {line.split()[0] for line in lines if "×" in line}
    assert {"moekit-cpu", "moekit-grouped_mm", "transformers", "bmm"} <= timed
    assert lines[-1] == "Nothing failed."


FAULTY_WORKER = """
import os, pathlib, sys, time, torch
from moekit.cli.doctor import checks, worker
from moekit.kernels import grouped_mm

real, calls = grouped_mm.backward, []
def drifting(*arguments):
    calls.append(1)
    gradients = real(*arguments)
    return gradients._replace(weight2=gradients.weight2 * (1 + len(calls) / 10))
grouped_mm.backward = drifting

chosen = [each for name, each in checks.all_checks(torch.device("cpu")).items() if name.startswith("grouped_mm")]
worker.all_checks = lambda device: dict(enumerate([*chosen, lambda: os._exit(9), lambda: None]))
worker.main(torch.device("cpu"), int(sys.argv[2]), pathlib.Path(sys.argv[3]))
"""


def test_a_wrong_gradient_a_drift_and_a_crash_each_cost_one_line(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY_WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(launch, "WORKER", "faulty")
    monkeypatch.setattr(launch, "all_checks", lambda device: ["values", "bits", "crash", "last"])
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
