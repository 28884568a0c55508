import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, MixtralForCausalLM

from tests.environment import need_hub, needs
from tests.integration.commands import metrics, succeed
from tests.unit_tests.upcycle.models import upcycle

ROOT = Path(__file__).parents[2]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def torchrun_losses(example, *flags):
    torchrun = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK, "--nproc-per-node=2"]
    return [
        float(each) for each in re.findall(r"loss ([\d.]+)", succeed(*torchrun, ROOT / "examples" / example, *flags))
    ]


@pytest.fixture(scope="module")
def small_smollm(tmp_path_factory):
    """SmolLM2's tokenizer on a tiny model, since the real one takes minutes."""
    need_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    folder, tokenizer = (
        tmp_path_factory.mktemp("dense"),
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    )
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.slow
@needs("megatron-core")
def test_the_megatron_example_learns():
    losses = torchrun_losses("megatron_gpt.py")
    assert losses[-1] < losses[0] / 4


@needs("accelerate", "matplotlib")
def test_the_trainer_example_learns_and_logs_its_load(small_smollm, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", f"--model={small_smollm}", f"--out={tmp_path}", "--steps=4"])
    log = runpy.run_path(str(ROOT / "examples/upcycle_smollm.py"))["trainer"].state.log_history
    held_out = [line["eval_loss"] for line in log if "eval_loss" in line]
    trained = [line for line in metrics(tmp_path) if "tokens_per_expert" in line]
    assert held_out[-1] < held_out[0]
    assert [sum(load) for load in trained[0]["tokens_per_expert"].values()] == [2 * 4 * 128 * 2] * 2


@pytest.mark.slow
@pytest.mark.any_version
def test_the_sharding_example_learns_and_exports(small_smollm, tmp_path):
    upcycle(small_smollm, tmp_path / "moe", "--experts=4")
    losses = torchrun_losses("shard_smollm.py", tmp_path / "moe", "--ep=2", "--steps=3", f"--out={tmp_path}")
    assert losses[0] > losses[1] > losses[2]
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path / "model")) is MixtralForCausalLM


def test_the_first_code_in_the_api_page_runs(tmp_path):
    (tmp_path / "api.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)[1])
    names = runpy.run_path(str(tmp_path / "api.py"))
    assert names["y"].shape == names["x"].shape
    assert names["stats"].tokens_per_expert.sum() == 2 * 16 * 4
