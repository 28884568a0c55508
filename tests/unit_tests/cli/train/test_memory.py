"""What cannot fit is refused before anything is made, and what fits is not."""

import os
from types import SimpleNamespace

import pytest
import torch

from moekit.cli import app
from moekit.cli.train import memory
from moekit.cli.train.corpus import prepare_corpus
from moekit.cli.train.job import plan_job
from moekit.cli.train.trainer import Trainer
from moekit.io.messages import RunError
from tests.megatron_setup import start
from tests.ranks import run_on_cpu

pytestmark = pytest.mark.any_version

TINY = "--hidden-size 2 --heads 1 --expert-size 1 --seq-length 2 --batch-size 2"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("The quick brown fox jumps over the lazy dog. " * 5000)
    return tmp_path / "a.txt"


@pytest.fixture(autouse=True)
def host_of_8_gib(monkeypatch):
    monkeypatch.setattr(memory, "host_room", lambda: 8 * 2**30)
    monkeypatch.setattr("megatron.core.optimizer.distrib_optimizer.HAVE_APEX_OR_TE", False)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # --device cpu hides the GPUs


@pytest.mark.parametrize(
    "flags",
    [
        "--layers 100000",
        "--layers 1000000000000",
        f"--layers 1000000 {TINY}",
        f"--experts 4000000 {TINY}",
        "--experts 1000000000000",
        "--hidden-size 1000000",
        "--expert-size 1000000000",
        "--seq-length 100000",
        "--batch-size 1000000000 --micro-batch-size 1",
        "--vocab-size 2000000",
        "--nproc 1000 --batch-size 1000",
        "--set num_layers=100000",
        "--set kv_channels=100000000",
        "--set moe_shared_expert_intermediate_size=1000000000",
        "--set moe_layer_freq=2 --set ffn_hidden_size=1000000000",
    ],
)
def test_what_cannot_fit_is_refused_and_leaves_no_folder(tmp_path, text, flags, monkeypatch):
    monkeypatch.setattr("moekit.cli.launcher.launch", lambda *_, **__: pytest.fail("It was not refused."))
    with pytest.raises(RunError, match=r"needs at least [\d,]+ MiB, and the host has 8,192 MiB"):
        app(["train", "--device=cpu", f"--data={text}", f"--out={tmp_path}/run", *flags.split()], standalone_mode=False)
    assert not (tmp_path / "run").exists()


def test_an_endless_sample_is_refused():
    with pytest.raises(RunError, match="--sample-tokens 1000000000 is over the limit of 1,048,576"):
        app(["train", "--sample-tokens=1000000000"], standalone_mode=False)


def test_a_model_for_many_gpus_is_judged_by_one_ranks_share(settings, text, tmp_path, monkeypatch):
    """Mixtral 8x7B's sizes: its weights, gradients and moments take 650 GB."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=80 * 2**30))
    sizes = {"layers": 32, "hidden_size": 4096, "heads": 32, "expert_size": 14336, "dtype": "bf16", "batch_size": 64}
    chosen = settings(data=text, device="cuda", ep=8, **sizes)
    corpus = prepare_corpus(chosen, tmp_path)
    memory.check_fits(plan_job(chosen, corpus, world_size=32), 8)
    with pytest.raises(RunError, match="and the GPU has 81,920 MiB"):
        memory.check_fits(plan_job(chosen, corpus, world_size=8), 8)


def _estimated_and_held(settings, corpus):
    job = plan_job(settings, corpus, 1)
    start(1)
    trainer = Trainer(job)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.step(1)
    parameters = list(trainer.gpt.parameters())
    for parameter in parameters:
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    config = job.transformer_config()
    matrices = sum(each.numel() for each in parameters if each.ndim > 1)
    assert sum(memory.count_parameters(config, corpus.vocab_size)) == matrices
    return memory.tensor_bytes(job, config), 16 * matrices + sum(saved.values())


@pytest.mark.parametrize(
    "overrides", [(), ("moe_layer_freq=2", "num_query_groups=2", "moe_shared_expert_intermediate_size=8")], ids=str
)
def test_the_estimate_is_under_what_a_step_holds(settings, text, tmp_path, overrides):
    chosen = settings(data=text, hidden_size=16, expert_size=12, batch_size=4, overrides=overrides)
    ((estimated, held),) = run_on_cpu(1, _estimated_and_held, chosen, prepare_corpus(chosen, tmp_path))
    assert held / 4 < estimated <= held
