"""Files that a release wrote still open, and give the values that they gave then."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moekit
from moekit import checkpoint
from moekit.cli.bench.report import as_json
from moekit.cli.bench.results import Figures, Result, Row
from moekit.cli.bench.workloads import Workload
from moekit.cli.machine import Machine
from tests.environment import needs
from tests.integration.commands import metrics
from tests.ranks import run_on
from tests.released.samples import RESUME, TOKENS, losses_of_two_steps, run_archive, shard_mixtral
from tests.tensors import assert_near

RELEASE = Path(__file__).with_name("0.1.0")


@pytest.fixture
def samples(tmp_path):
    shutil.unpack_archive(RELEASE / "samples.zip", tmp_path)
    return tmp_path


@pytest.fixture
def expected(samples):
    return json.loads((samples / "expected.json").read_text())


@needs("megatron-core", "matplotlib")
def test_a_run_resumes_to_the_same_steps(tmp_path):
    from tests.integration.forked import run_moekit

    shutil.unpack_archive(RELEASE / f"{run_archive()}.zip", tmp_path)
    status, _, err = run_moekit(*RESUME, "--encoding=utf-8", cwd=tmp_path)
    assert status == 0, err
    resumed = map(json.loads, (tmp_path / "resumed.jsonl").read_text().splitlines())
    for now, then in zip(metrics(tmp_path / "run"), resumed, strict=True):
        assert now["tokens_per_expert"] == then["tokens_per_expert"]
        for name in then.keys() - {"tokens_per_expert", "seconds"}:
            assert_near(now[name], then[name], what=f"{name} of step {then['step']}")


@pytest.mark.parametrize("megatron", ["0.16", "0.21"])
def test_moekit_args_describe_a_runs_model(tmp_path, megatron):
    """The values are the flags that the run was started with."""
    shutil.unpack_archive(RELEASE / f"run-on-megatron-{megatron}.zip", tmp_path)
    found = checkpoint.read(tmp_path / "run/checkpoints")
    assert "args" not in found.common
    assert (found.iteration, found.args["expert_model_parallel_size"]) == (2, 2)
    checkpoint.convert(tmp_path / "run/checkpoints", tmp_path / "hf", "hf", drop_optimizer=True)
    config = json.loads((tmp_path / "hf/config.json").read_text())
    sizes = {"num_hidden_layers": 1, "hidden_size": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
    assert _holds(config, sizes | {"vocab_size": 257})


def _holds(now, then):
    """Whether `now` has everything that `then` has. Objects may have gained keys."""
    if isinstance(then, dict):
        return all(key in now and _holds(now[key], then[key]) for key in then)
    if isinstance(then, list):
        return len(now) == len(then) and all(map(_holds, now, then))
    return now == then


def test_bench_results_fit_the_dataclasses_and_are_written_again_as_they_were(samples):
    def row(fields):
        figures = {kind: fields[kind] and Figures(**fields[kind]) for kind in ("forward", "with_backward")}
        return Row(**fields | figures)

    def result(fields):
        return Result(**fields | {"workload": Workload(**fields["workload"]), "rows": list(map(row, fields["rows"]))})

    then = json.loads((samples / "bench.json").read_text())
    results = list(map(result, then["results"]))
    assert results[0].row("megatron-sequential").with_backward.speedup == 1
    assert _holds(json.loads(as_json(Machine(**then["machine"]), results)), then)


def test_a_converted_model_gives_the_same_logits_and_is_saved_as_it_was(samples, expected):
    model = moekit.load_moefied(samples / "converted")
    assert_near(model(TOKENS).logits, expected["converted logits"])
    moekit.save_moefied(model, samples / "again")
    now, then = (json.loads((samples / name / "config.json").read_text())["moekit"] for name in ("again", "converted"))
    assert _holds(now, then)
    _assert_same_tensors(samples / "again", samples / "converted")


def _resume_sharded(path, axis):
    sharded, optimizer = shard_mixtral(axis)
    return sharded.load(path, optimizer), losses_of_two_steps(sharded, optimizer)


@pytest.mark.parametrize("axis", ["ep", "tp"])
def test_a_sharded_checkpoint_resumes_to_the_same_losses(samples, expected, axis):
    for extra, losses in run_on(2, _resume_sharded, samples / "sharded", axis):
        assert extra == {"step": 2}
        assert_near(losses, expected["sharded losses"])


def _assert_same_tensors(folder, other):
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (folder, other)), rtol=0, atol=0)


def test_an_unfinished_target_is_refused_and_can_be_finished(samples):
    source, target = samples / "megatron", samples / "unfinished"
    with pytest.raises(checkpoint.RunError, match="is unfinished"):
        checkpoint.read(target)
    assert checkpoint.reshard(source, target, tp=2, ep=1, only_ranks=[1]).ranks_left == ()
    assert not (target / "moekit-unfinished.json").exists()
    checkpoint.convert(target, samples / "back", "hf")
    _assert_same_tensors(samples / "back", samples / "mixtral")
