"""`moekit checkpoint` as its own process, and on a real model from huggingface.co."""

import importlib.util
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tokenizers import models
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from moekit import checkpoint
from tests.environment import ROOT, need_hub, needs
from tests.integration.commands import MOEKIT, finish, start, succeed
from tests.ranks import run_on
from tests.tensors import assert_near
from tests.unit_tests.checkpoint import released
from tests.unit_tests.checkpoint.files import TRACKER, assert_same, load, random_model, save, states
from tests.unit_tests.checkpoint.test_companions import save_tokenizer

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
    args = checkpoint.convert(name, tmp_path / "megatron", "torch_dist").target.args
    source = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))
    checkpoint.convert(tmp_path / "megatron", tmp_path / "back", "hf")
    assert_same(load_file(tmp_path / "back/model.safetensors"), load_file(source / "model.safetensors"))

    tokens = AutoTokenizer.from_pretrained(tmp_path / "back")("The capital of France is", return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(tokens).logits
    in_fp32 = args | {"bf16": False, "params_dtype": torch.float32}
    assert_near(run_on(1, logits, tmp_path / "megatron", in_fp32, tokens, False)[0], expected)


@pytest.mark.slow
@needs("megatron-core")
def test_the_printed_flags_start_a_job_and_restart_it_and_its_export_can_stop_generating(tmp_path):
    if not importlib.util.find_spec("megatron.training"):
        pytest.skip("this megatron-core has no megatron.training")
    source = released.save(tmp_path / "hf", "Mixtral", eos_token_id=7, max_position_embeddings=8)
    save_tokenizer(source, eos=7)
    GenerationConfig(eos_token_id=[7, 9]).save_pretrained(source)
    printed = checkpoint.convert(source, tmp_path / "converted", "torch_dist").notes[-1].partition("Megatron with ")[2]
    job = """--load run --save run --save-interval 2 --exit-interval 2 --train-iters 9 --lr 0.01 --log-interval 1
    --mock-data --tokenizer-type HuggingFaceTokenizer --tokenizer-model hf --seq-length 8 --micro-batch-size 2
    --eval-iters 0 --eval-interval 100 --num-workers 0"""
    command = [*MOEKIT, "run", ROOT / "examples/pretrain_gpt.py", *shlex.split(printed), *job.split()]
    for steps in (["1", "2"], ["3", "4"]):
        out = succeed(*command, environment={"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}, cwd=tmp_path)
        assert re.findall(r"iteration +(\d+)/", out) == steps

    checkpoint.convert(tmp_path / "run", tmp_path / "back", "hf", drop_optimizer=True)
    model = released.load(tmp_path / "back")
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (7, [7, 9])


@pytest.mark.exhaustive
@needs("megatron-core>=0.21")
def test_the_walkthroughs_scripts_train_the_last_layer_and_find_the_exports_logits(tmp_path):
    source = released.save(tmp_path / "hf", "Granite")
    save_tokenizer(source, eos=7, model=models.Unigram([(f"w{token}", -1.0) for token in range(8)] + [("e", -1.0)], 0))
    printed = checkpoint.convert(source, tmp_path / "converted", "torch_dist").notes[-1].partition("Megatron with ")[2]

    def run(script, flags):
        job = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model hf --seq-length 8 --micro-batch-size 1"
        words = shlex.split(f"{printed} {job} --num-workers 0 --load run {flags}")
        environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        return succeed(*MOEKIT, "run", ROOT / "examples" / script, *words, environment=environment, cwd=tmp_path)

    steps = "--train-iters 2 --lr 0.1 --mock-data --eval-iters 0 --eval-interval 9 --save run --save-interval 2"
    run("finetune_gpt.py", f"{steps} --use-distributed-optimizer --train-last-layers 1")
    checkpoint.convert(tmp_path / "run", tmp_path / "back", "hf", drop_optimizer=True)
    before, after = map(released.weights, (source, tmp_path / "back"))
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {key for key in before if key.startswith("model.layers.1.")}
    assert float(re.search(r"differ by at most (\S+)\.", run("compare_logits.py", "--hf-model back"))[1]) < 1e-5
