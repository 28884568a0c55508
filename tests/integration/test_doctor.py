"""`moekit doctor`, on the GPU if there is one."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from moekit.cli import app
from moekit.cli.doctor import checks, layer
from moekit.cli.doctor.layer import NotRun
from moekit.io.messages import RunError
from moekit.kernels.comparison import Mismatch
from moekit.kernels.experts.triton import tiles
from tests import ranks
from tests.environment import needs
from tests.integration import commands, flawed_checks
from tests.integration.quick_ranks import launch_forks
from tests.unit_tests.kernels.triton.test_hopper import on_hopper

AS_A_PLAIN_CPU = """
import gc
from tests.startup import interpreter_hooks

gc.set_threshold(100_000)
interpreter_hooks.install(as_hopper=False)
"""


@pytest.mark.slow
@needs("transformers")
@pytest.mark.any_version
def test_a_healthy_machine_without_megatron(tmp_path, monkeypatch):
    (tmp_path / "megatron.py").write_text("raise ImportError('hidden by this test')")
    (tmp_path / "sitecustomize.py").write_text(AS_A_PLAIN_CPU)
    monkeypatch.setitem(commands.ENVIRONMENT, "PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    lines = commands.succeed(*commands.MOEKIT, "doctor").splitlines()
    gpus = torch.cuda.device_count()
    for name in checks.all_checks(torch.device("cuda" if gpus else "cpu")):
        (line,) = (each for each in lines if name in each)
        left_out = {0: "sync" in name or "CUDA" in name, 1: "two ranks" in name}.get(gpus, False)
        left_out |= "tuned" in name or ("Hopper" in name and not (gpus and tiles.architecture(ranks.device()) == 90))
        assert line.startswith("not run" if left_out else "ok")
    timed = {line.split()[0] for line in lines if "×" in line}
    assert {"moekit-cpu", "moekit-grouped_mm", "transformers", "bmm"} <= timed
    assert lines[-1] == "Nothing failed."


@pytest.mark.slow
@pytest.mark.any_version
@on_hopper
def test_hoppers_kernels_pass_on_their_card_or_in_the_tests_interpreter(monkeypatch):
    monkeypatch.setattr(checks, "launch", launch_forks)
    findings = list(checks.examine(ranks.device().type, seconds=180, only="Hopper"))
    assert [finding.status for finding in findings] == ["ok", "ok"], findings


@pytest.mark.any_version
def test_a_wrong_gradient_a_drift_a_wrong_rank_and_a_crash_each_cost_one_line(monkeypatch):
    monkeypatch.setattr(checks, "all_checks", flawed_checks.all_checks)
    monkeypatch.setattr(checks, "launch", launch_forks)
    result = CliRunner().invoke(app, ["doctor", "--device", "cpu", "--no-bench"])
    values, bits, second_rank, crash, last = result.output.splitlines()[-5:]
    assert "result 4 of the layer is off" in values
    assert "result 4 of the repeated step is off" in bits
    assert "on rank 1: Mismatch: result 0 of the exchange is off" in second_rank
    assert "ended with status 9" in crash
    assert last.startswith("ok")
    with pytest.raises(RunError, match="4 failed: values; bits; second rank; crash"):
        raise result.exception


@pytest.mark.any_version
def test_only_some_checks(monkeypatch):
    monkeypatch.setattr(checks, "all_checks", flawed_checks.all_checks)
    monkeypatch.setattr(checks, "launch", launch_forks)
    for only, message in (
        ("rash", r"^1 failed: crash\.$"),
        ("tiles", "--only is 'tiles', which is in no check's name"),
    ):
        with pytest.raises(RunError, match=message):
            raise CliRunner().invoke(app, ["doctor", "--device", "cpu", "--no-bench", "--only", only]).exception


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (flawed_checks.rounded_logits, "result 0 of the router's logits is off"),
        (flawed_checks.rounded_logits_in_inference, "result 1 of the router's logits is off"),
        (flawed_checks.large_router_gradients, "result 0 of the router's gradients is off"),
        (flawed_checks.router_reads_padding, "result 1 of the router's gradients is off by nan"),
    ],
)
def test_a_flawed_router_is_found(flaw, message):
    with flaw(), pytest.raises(Mismatch, match=message):
        layer.routes_in_fp32(ranks.device())


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (flawed_checks.overwritten_main_grad, "result 4 of the step with main_grad is off"),
        (flawed_checks.rounded_main_grad, "result 4 of the step with main_grad is off"),
        (flawed_checks.unmarked_main_grad, "not marked as added"),
    ],
)
def test_a_flawed_main_grad_is_found(flaw, message):
    with flaw(), pytest.raises(Mismatch, match=message):
        layer.adds_to_main_grad("cpu", ranks.device())


def _exchange_with_and_without(flaw, message):
    layer.exchanges_rows(torch.device("cpu"))
    with flaw(), pytest.raises(Mismatch, match=message):
        layer.exchanges_rows(torch.device("cpu"))


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (flawed_checks.dropped_group, "0 all-gathers and 0 all-to-alls ran"),
        (flawed_checks.shifted_rows, "result 0 of the exchange is off"),
    ],
)
def test_one_rank_really_exchanges_its_rows(flaw, message):
    """Not in this process. Other tests fork it, and torch warns in a fork that takes another rank."""
    ranks.run_on_cpu(1, _exchange_with_and_without, flaw, message)


@pytest.mark.any_version
def test_with_one_gpu_the_exchange_between_two_is_left_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    found = checks.all_checks(torch.device("cuda"))
    assert found["all-to-all: one rank over NCCL"].group_size == 1
    two_ranks = found["all-to-all: two ranks over NCCL"]
    assert two_ranks.group_size is None
    with pytest.raises(NotRun, match="needs 2 GPUs, and torch sees 1"):
        two_ranks.run()


@pytest.mark.any_version
def test_checks_that_run_out_of_time_have_failed():
    assert {finding[1:3] for finding in checks.examine("cpu", seconds=0)} == {("FAILED", "time ran out")}
