"""Megatron's own training loop under `moekit run`, with the command that docs/run.md shows."""

import re
import shlex
import shutil
import sys

import pytest
import torch

from tests.environment import ROOT, needs
from tests.integration.commands import succeed
from tests.integration.serving import MOCK_DOCUMENTS, serving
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
from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
from megatron.core.transformer.moe.moe_layer import MoELayer

MockGPTLowLevelDataset.size = {MOCK_DOCUMENTS}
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


def documented_flags():
    command = re.search(r"```sh\n(.*?)```", (ROOT / "docs/run.md").read_text(), re.S)[1]
    words = shlex.split(command.replace("\\\n", ""))
    return words[words.index(EXAMPLE) + 1 :]


def logged(out):
    """The losses and the gradient's norm, by iteration."""
    names = ("lm loss", "load_balancing_loss", "mtp_1 loss", "grad norm")
    lines = re.findall(r"iteration +(\d+)/(.*)", out)
    return {int(step): dict(re.findall(rf"({'|'.join(names)}): (\S+)", line)) for step, line in lines}


def test_either_layer_resumes_the_other(tmp_path):
    """moekit's ranks start as the docs show. Stock's are forks, which share one import of Megatron."""
    flags = [*documented_flags(), *FEATURES, "--train-iters=6", "--num-workers=0"]
    flags.remove("--bf16")  # in which the layers' roundings differ
    script = tmp_path / "script.py"
    script.write_text(WATCHED_EXAMPLE)

    def checked(out, owner):
        assert set(re.findall("<MoE layers: (.*?)>", out)) == {f"{owner} {owner}"}  # the decoder's and MTP's
        assert out.count("experts: moekit's, fused") == (owner == "moekit")
        return logged(out)

    with serving(tmp_path, "cpu", "--layer=stock") as run:

        def stock(*more):
            succeeded, out = run([*flags, *more], script, ranks=2)
            assert succeeded, out
            return checked(out, "megatron")

        expected = stock("--save=first", "--save-interval=2")
        more = ["--load=first", "--ckpt-step=2", "--save=second", "--save-interval=2", "--exit-interval=4"]
        there = checked(succeed(*TWO_RANKS, "run", script, *flags, *more, environment=NO_GPU, cwd=tmp_path), "moekit")
        shutil.rmtree(tmp_path / "first")
        back = stock("--load=second")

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
