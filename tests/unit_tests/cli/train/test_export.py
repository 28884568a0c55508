"""A run's checkpoint describes the model that was trained, whatever `--set` made of it."""

import json
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from moekit import checkpoint
from moekit.checkpoint.settings.arguments import own_entry, saved_args, saved_layout, with_lost_lists
from moekit.cli.train.corpus import prepare_corpus
from moekit.io.run_folder import read_metrics, write_header
from tests.integration.commands import SMALL
from tests.integration.forked import output_of
from tests.tensors import assert_near

# Large weights, so that the loss depends on every setting.
FLAGS = [*SMALL, "--device=cpu", "--ep=1", "--steps=2", "--sample-tokens=0", "--set=init_method_std=0.3"]
WORDS = ["the", "quick", "brown", "fox", "jumps", "<end>"]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS[:-1], 900)))
    return tmp_path / "a.txt"


def test_a_window_the_tokenizer_and_uneven_stages_reach_transformers(tmp_path, text, settings):
    words = Tokenizer(models.WordLevel({word: token for token, word in enumerate(WORDS)}, "the"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(tmp_path / "words")
    stages = ["--layers=4", "--pp=2", "--set=num_layers_in_first_pipeline_stage=1"]
    data = ["--data", text, "--tokenizer", tmp_path / "words"]
    output_of("train", *FLAGS, *stages, *data, "--set=window_size=[3,0]", "--out", tmp_path / "run")
    corpus = prepare_corpus(settings(data=text, tokenizer=str(tmp_path / "words"), seq_length=32), tmp_path)
    shutil.rmtree(tmp_path / "words")

    saved = checkpoint.read(tmp_path / "run/checkpoints")
    assert (saved.layout.stage_layers, saved.optimizer.steps_taken) == ((1, 3), 2)
    assert (saved.args["params_dtype"], saved.args["activation_func"]) == ("torch.float32", "silu")
    checkpoint.convert(tmp_path / "run/checkpoints", tmp_path / "hf", "hf", drop_optimizer=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", experts_implementation="eager")
    batch = torch.from_numpy(corpus.held_out_batch(32))
    assert_near(model(batch, labels=batch).loss.item(), read_metrics(tmp_path / "run")[-1]["held_out_loss"])
    assert (model.generation_config.bos_token_id, model.generation_config.eos_token_id) == (None, 5)
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").encode("fox quick") == [3, 1]


def test_a_list_that_no_family_can_express_is_refused_by_name(tmp_path, text):
    output_of("train", *FLAGS, "--data", text, "--set=no_rope_freq=2", "--out", tmp_path / "run")
    with pytest.raises(checkpoint.RunError, match=r"no_rope_freq=\[0, 1\] would be null"):
        checkpoint.convert(tmp_path / "run/checkpoints", tmp_path / "hf", "hf", drop_optimizer=True)
    without = checkpoint.Hints({"no_rope_freq": None})
    checkpoint.convert(tmp_path / "run/checkpoints", tmp_path / "hf", "hf", drop_optimizer=True, hints=without)
    assert json.loads((tmp_path / "hf/config.json").read_text())["eos_token_id"] == 256  # the end of a text of bytes


@pytest.mark.slow
def test_uneven_stages_resume_in_another_layout_with_the_same_losses(tmp_path, text):
    """Three layers, which even stages could not share."""
    flags = [*FLAGS, "--data", text, "--aux-loss=0", "--layers=3", "--pp=2"]
    output_of("train", *flags, "--set=num_layers_in_first_pipeline_stage=1", "--out", tmp_path / "same")
    shutil.copytree(tmp_path / "same", tmp_path / "other")
    output_of("train", "--resume", "--steps=4", "--out", tmp_path / "same")
    other = ["--set=init_method_std=0.3", "--set=num_layers_in_first_pipeline_stage=2"]
    output_of("train", "--resume", "--steps=4", "--out", tmp_path / "other", *other)
    assert checkpoint.read(tmp_path / "other/checkpoints").layout.stage_layers == (2, 1)
    assert_near(*([step["loss"] for step in read_metrics(tmp_path / run)] for run in ("other", "same")))


def test_what_the_first_release_left_out_is_taken_from_run_json_and_never_guessed(tmp_path):
    """Its `moekit_args` lack the lists, here `window_size`, and have the stages under the config's name."""
    then = {"num_moe_experts": 4, "timers": None, "no_rope_freq": None, "window_attn_skip_freq": None}
    then |= {"pipeline_model_parallel_size": 2, "num_layers_in_first_pipeline_stage": 1}
    args = saved_args(own_entry(then), None, checkpoint.Hints())
    assert saved_layout(args, 4, has_experts=True).stage_layers == (1, 3)
    folder = tmp_path / "checkpoints/iter_0000002"
    assert "did not save" in with_lost_lists(args, folder)["window_size"]
    write_header(tmp_path, {"flags": {"overrides": ["window-size = [3, 0]", "hidden_dropout=0.1"]}})
    assert with_lost_lists(args, folder) == args | {"window_size": [3, 0]}
