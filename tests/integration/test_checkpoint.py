"""`moekit checkpoint` as its own process, and on a real model from huggingface.co."""

import os
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from moekit import checkpoint
from tests.environment import need_hub
from tests.integration.commands import finish, start
from tests.ranks import run_on
from tests.tensors import assert_near
from tests.unit_tests.checkpoint.files import TRACKER, assert_same, load, random_model, save, states

# The command with the libraries that it must not need broken. It is killed as it opens the second rank's file.
BROKEN = """
import os, signal, sys

def watch(event, arguments):
    if event == "import" and arguments[0] in ("transformer_engine", "megatron", "transformers"):
        raise RuntimeError(f"{arguments[0]} is broken")
    if event == "open" and ".killed.partial" in str(arguments[0]) and "mp_rank_00_001" in str(arguments[0]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
import moekit
from moekit.cli import main

moekit.MoELayer(moekit.MoEConfig(hidden_size=4, num_moe_experts=2, moe_ffn_hidden_size=4))
for target in ("whole", "killed"):
    sys.argv[1:] = ["checkpoint", "reshard", os.path.join(FOLDER, "source"), os.path.join(FOLDER, target), "--pp", "2"]
    try:
        main()
    except SystemExit as stop:
        assert not stop.code
"""


def test_it_runs_beside_broken_extras_and_a_kill_leaves_nothing_that_looks_whole(tmp_path):
    model = random_model(2)
    save(tmp_path / "source", states(model))
    status, out, err = finish(start(sys.executable, "-u", "-c", f"FOLDER = {str(tmp_path)!r}{BROKEN}"))
    assert (status, out.partition(":")[0]) == (-9, f"Wrote {tmp_path / 'whole'}"), err
    assert_same(load(tmp_path / "whole"), states(model, [1, 1]))

    (draft,) = tmp_path.glob(".killed.partial-*")
    assert sorted(os.listdir(tmp_path)) == [draft.name, "source", "whole"]
    assert not (draft / TRACKER).exists()
    assert "was killed" in " ".join(checkpoint.reshard(tmp_path / "source", tmp_path / "killed").notes)


@pytest.mark.slow
@pytest.mark.any_version
@torch.no_grad()
def test_smollm_has_its_logits_in_megatron_and_its_bits_back(tmp_path):
    from tests.unit_tests.checkpoint.megatron_runs import logits

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    need_hub(name)
    source = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))
    args = checkpoint.convert(source, tmp_path / "megatron", "torch_dist").target.args
    checkpoint.convert(tmp_path / "megatron", tmp_path / "back", "hf")
    assert_same(load_file(tmp_path / "back/model.safetensors"), load_file(source / "model.safetensors"))

    tokens = AutoTokenizer.from_pretrained(tmp_path / "back")("The capital of France is", return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(tokens).logits
    in_fp32 = args | {"bf16": False, "params_dtype": torch.float32}
    assert_near(run_on(1, logits, tmp_path / "megatron", in_fp32, tokens, False)[0], expected)
