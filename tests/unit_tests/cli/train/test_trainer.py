"""The trainer on ranks that are already running, which is much quicker than through the command."""

import dataclasses
import math

import pytest
import torch.distributed as dist

from moekit.cli.train.corpus import prepare_corpus
from moekit.cli.train.job import plan_job
from moekit.cli.train.trainer import Trainer
from tests.megatron_setup import start
from tests.ranks import run_on_cpu
from tests.tensors import assert_near

SMALL = {"layers": 2, "hidden_size": 16, "expert_size": 12, "seq_length": 16, "batch_size": 4, "steps": 4}


@pytest.fixture
def train(settings, tmp_path):
    (tmp_path / "a.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)

    def run(ranks, **flags):
        chosen = settings(data=tmp_path / "a.txt", **SMALL | flags)
        return run_on_cpu(ranks, _train, chosen, prepare_corpus(chosen, tmp_path))[0]

    return run


def _train(settings, corpus):
    job = plan_job(settings, corpus, dist.get_world_size())
    start(job.layout.ep)
    trainer = Trainer(job)
    return [trainer.step(step) | {"held_out_loss": trainer.held_out_loss()} for step in range(1, settings.steps + 1)]


def assert_same_steps(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours["tokens_per_expert"] == theirs["tokens_per_expert"]
        for name in ("loss", "held_out_loss", "grad_norm", "aux_loss", "z_loss"):
            assert_near(ours[name], theirs[name], what=name)


@pytest.mark.parametrize(
    "flags",
    [
        {"backend": "grouped_mm", "top_k": 3, "limit_devices": 1},
        {
            "top_k": 1,
            "limit_devices": 3,
            "overrides": ("moe_grouped_gemm=false", "add_bias_linear=true", "hidden_dropout=0.1"),
        },
        {"overrides": ("moe_layer_freq=[0,1]", "recompute_granularity=selective", "recompute_modules=['moe']")},
    ],
    ids=["device limit", "top-1 loop with dropout", "dense layer and recompute"],
)
def test_options_train_as_stock_does(train, flags):
    assert_same_steps(train(2, **flags), train(2, **flags, layer="stock"))


def test_a_field_that_acts_through_the_spec_is_honoured(train):
    assert train(1, overrides=("qk_l2_norm=true",))[0]["grad_norm"] != train(1)[0]["grad_norm"]


def test_the_layout_does_not_change_the_run(train):
    one_process = train(1, micro_batch_size=1)
    assert [sum(counts) for counts in one_process[-1]["tokens_per_expert"].values()] == [4 * 16 * 2] * 2
    assert_same_steps(train(2, ep=2, micro_batch_size=1), one_process)
    assert_same_steps(train(4, ep=2), one_process)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bit_training_follows_fp32(train, dtype):
    same_weights = ("use_cpu_initialization=true",)  # with which Megatron draws them in fp32 for any dtype
    steps, exact = (train(2, dtype=each, overrides=same_weights) for each in (dtype, "fp32"))
    assert steps[-1]["held_out_loss"] < math.log(257) - 0.05
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in steps] == pytest.approx([step[name] for step in exact], rel=0.03)


def _unbroken_and_resumed(settings, corpus):
    job = plan_job(settings, corpus, dist.get_world_size())
    start(job.layout.ep, tp=job.layout.tp, pp=job.layout.pp)
    trainer = Trainer(job)
    trainer.step(1)
    trainer.save(1)
    dist.barrier()
    unbroken = [trainer.step(step) for step in (2, 3)]
    trainer = Trainer(dataclasses.replace(job, steps_done=1))
    return unbroken, [trainer.step(step) for step in (2, 3)]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (4, {"ep": 2, "dtype": "fp16"}),
        pytest.param(4, {"ep": 1, "tp": 2, "pp": 2, "dtype": "bf16"}, marks=pytest.mark.exhaustive),
        pytest.param(2, {"layer": "stock", "overrides": ("moe_layer_freq=[0,1]",)}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_checkpoint_restores_every_bit(settings, tmp_path, ranks, flags):
    (tmp_path / "a.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    chosen = settings(data=tmp_path / "a.txt", **SMALL | flags)
    unbroken, resumed = run_on_cpu(ranks, _unbroken_and_resumed, chosen, prepare_corpus(chosen, tmp_path))[0]
    assert resumed == unbroken
