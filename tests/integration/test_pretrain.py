"""Megatron's own training loop under `moekit run`, with the command that docs/run.md shows."""

import importlib.util
import re
import shlex
import shutil
import sys

import pytest
import torch

from tests.environment import ROOT, needs
from tests.integration.commands import MOEKIT, succeed
from tests.tensors import assert_near

pytestmark = [pytest.mark.slow, needs("megatron-core", "typer", "rich")]

EXAMPLE = "examples/pretrain_gpt.py"
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TWO_RANKS = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK, "--nproc-per-node=2", "-m", "moekit"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
FEATURES = [
    "--qk-layernorm",
    "--moe-layer-freq=[0,1]",
    "--moe-shared-expert-intermediate-size=32",
    "--mtp-num-layers=1",
    "--position-embedding-type=rope",
]

# The example, which also tells whose MoE layers are in the model that it trains.
WATCHED_EXAMPLE = f"""
import os, runpy
import megatron.training
from megatron.core.transformer.moe.moe_layer import MoELayer

real_pretrain = megatron.training.pretrain

def pretrain(config, datasets, model_type, forward_step):
    def watched_step(batches, model):
        owners = [type(each).__module__.split(".")[0] for each in model.modules() if isinstance(each, MoELayer)]
        os.write(1, f"<MoE layers: {{' '.join(owners)}}>".encode())
        return forward_step(batches, model)

    real_pretrain(config, datasets, model_type, watched_step)

megatron.training.pretrain = pretrain
runpy.run_path({str(ROOT / EXAMPLE)!r}, run_name="__main__")
"""


@pytest.fixture
def flags():
    if not importlib.util.find_spec("megatron.training"):
        pytest.skip("this megatron-core has no megatron.training")
    command = re.search(r"```sh\n(.*?)```", (ROOT / "docs/run.md").read_text(), re.S)[1]
    words = shlex.split(command.replace("\\\n", ""))
    return words[words.index(EXAMPLE) + 1 :]


def logged(out):
    """The losses and the gradient's norm, by iteration."""
    names = ("lm loss", "load_balancing_loss", "mtp_1 loss", "grad norm")
    lines = re.findall(r"iteration +(\d+)/(.*)", out)
    return {int(step): dict(re.findall(rf"({'|'.join(names)}): (\S+)", line)) for step, line in lines}


def test_either_layer_resumes_the_other(flags, tmp_path):
    flags.remove("--bf16")  # in which the layers' roundings differ
    script = tmp_path / "script.py"
    script.write_text(WATCHED_EXAMPLE)

    def train(layer, *more):
        command = [*TWO_RANKS, "run", f"--layer={layer}", script, *flags, *FEATURES, "--train-iters=6", *more]
        out = succeed(*command, "--num-workers=0", environment=NO_GPU, cwd=tmp_path)
        owner = "megatron" if layer == "stock" else layer
        assert set(re.findall("<MoE layers: (.*?)>", out)) == {f"{owner} {owner}"}  # the decoder's and MTP's
        assert out.count("experts: moekit's, fused") == (layer == "moekit")
        return logged(out)

    expected = train("stock", "--save=first", "--save-interval=2")
    there = train("moekit", "--load=first", "--ckpt-step=2", "--save=second", "--save-interval=2", "--exit-interval=4")
    shutil.rmtree(tmp_path / "first")
    back = train("stock", "--load=second")

    assert (list(there), list(back)) == ([3, 4], [5, 6])
    for step, values in (there | back).items():
        assert len(values) == 4
        # The norm has three decimals, so the same number can be printed one unit apart.
        assert abs(float(values.pop("grad norm")) - float(expected[step].pop("grad norm"))) < 0.0015
        assert_near(*(torch.tensor(list(map(float, each.values()))) for each in (values, expected[step])))

    files = [path for path in (tmp_path / "second").rglob("*") if path.is_file()]
    assert "run_config.yaml" in [path.name for path in files]
    ours = {path.name for path in files if b"moekit" in path.read_bytes()}
    assert ours == {"moekit-rehearsal.json", "moekit-routing.jsonl"}
    assert (tmp_path / "second/moekit-routing.jsonl").is_file()  # the monitor's, beside the checkpoints


def test_one_rank_learns_in_bf16_with_no_launcher(flags):
    one_rank = ["--expert-model-parallel-size=1", "--train-iters=8"]
    steps = logged(succeed(*MOEKIT, "run", ROOT / EXAMPLE, *flags, *one_rank, environment=NO_GPU))
    assert float(steps[8]["lm loss"]) < float(steps[1]["lm loss"]) - 0.3
