"""The special tokens, the tokenizer and the generation config, on the way from a training job back to transformers."""

import shutil

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from moekit import checkpoint
from tests.unit_tests.checkpoint import released

pytestmark = pytest.mark.any_version


def save_tokenizer(folder, eos, model=None):
    words = Tokenizer(model or models.WordLevel({f"w{token}": token for token in range(41)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w5", eos_token=f"w{eos}").save_pretrained(folder)


@pytest.fixture
def converted(tmp_path):
    source = released.save(tmp_path / "hf", "Mixtral", bos_token_id=5, eos_token_id=7)
    save_tokenizer(source, eos=7)
    GenerationConfig(bos_token_id=5, eos_token_id=[7, 9], do_sample=True, temperature=0.3).save_pretrained(source)
    checkpoint.convert(source, tmp_path / "converted", "torch")
    return tmp_path / "converted"


def as_a_job_saves(converted, name, **args):
    """The weights and the job's arguments, with none of the files beside them. test_launch.py has Megatron's own."""
    state = torch.load(converted / "release/mp_rank_00/model_optim_rng.pt", weights_only=False)
    root = converted.with_name(name)
    vars(state["args"]).update({"load": str(root), "tokenizer_type": "HuggingFaceTokenizer"} | args)
    (root / "iter_0000002/mp_rank_00").mkdir(parents=True)
    torch.save(state | {"iteration": 2}, root / "iter_0000002/mp_rank_00/model_optim_rng.pt")
    (root / "latest_checkpointed_iteration.txt").write_text("2")
    return root


def exported(run, **options):
    """What transformers makes of it: the ids in the config, the ids that end generation, and the temperature."""
    checkpoint.convert(run, run.with_name("back"), "hf", **options)
    model = released.load(run.with_name("back"))
    generation = model.generation_config
    return model.config.bos_token_id, model.config.eos_token_id, generation.eos_token_id, generation.temperature


@pytest.mark.parametrize("flag", ["pretrained_checkpoint", "load"])
def test_they_come_from_the_model_that_the_first_of_two_jobs_started_from(converted, flag):
    first = as_a_job_saves(converted, "first", **{flag: str(converted)})
    assert exported(as_a_job_saves(converted, "second", pretrained_checkpoint=str(first))) == (5, 7, [7, 9], 0.3)
    assert AutoTokenizer.from_pretrained(converted.with_name("back")).eos_token_id == 7


def test_or_from_the_folder_of_the_jobs_tokenizer(converted, tmp_path):
    run = as_a_job_saves(converted, "run", tokenizer_model=str(tmp_path / "hf"), pretrained_checkpoint="/gone")
    assert exported(run) == (5, 7, [7, 9], 0.3)


@pytest.mark.parametrize("model", [None, models.Unigram([(f"w{token}", -1.0) for token in range(41)], 0)])
def test_or_from_the_tokenizer_in_the_checkpoint(converted, model):
    run = as_a_job_saves(converted, "run")
    save_tokenizer(run / "iter_0000002/tokenizer", eos=11, model=model)
    assert exported(run)[:3] == (5, 11, 11)


def test_a_job_that_changed_the_end_token_outranks_its_first_model(converted):
    run = as_a_job_saves(converted, "run", pretrained_checkpoint=str(converted))
    save_tokenizer(run / "iter_0000002/tokenizer", eos=11)
    assert exported(run) == (5, 11, 11, 0.3)
    assert AutoTokenizer.from_pretrained(run.with_name("back")).eos_token_id == 11


def test_where_they_cannot_be_found_the_user_is_asked(converted, tmp_path, command, refusal):
    run = as_a_job_saves(converted, "run", pretrained_checkpoint=str(converted), tokenizer_model="someone/on-the-hub")
    shutil.rmtree(converted / "release")
    job = ("convert", run, tmp_path / "back", "--to", "hf")
    assert "would never stop generating" in refusal(*job)
    assert "has no config.json and no tokenizer" in refusal(*job, "--original", tmp_path / "nothing")
    assert "should be a token's id" in refusal(*job, "--arg", "eos_token_id=</s>")
    assert command(*job, "--original", tmp_path / "hf")[0] == 0
    assert GenerationConfig.from_pretrained(tmp_path / "back").eos_token_id == [7, 9]
    shutil.rmtree(tmp_path / "back")
    assert exported(run, hints=checkpoint.Hints({"eos_token_id": [3, 4]}))[:3] == (None, [3, 4], [3, 4])


def test_a_model_with_no_tokenizer_does_not_get_its_familys_default_ids(converted):
    assert exported(as_a_job_saves(converted, "run", tokenizer_type="NullTokenizer"))[:3] == (None, None, None)


def test_rows_past_the_saved_vocab_size_are_kept_if_the_tokenizer_uses_them(converted, tmp_path):
    run = as_a_job_saves(converted, "run", vocab_size=38)
    save_tokenizer(run / "iter_0000002/tokenizer", eos=40)
    assert exported(run)[1] == 40
    name = "model.embed_tokens.weight"
    assert released.weights(tmp_path / "back")[name].equal(released.weights(tmp_path / "hf")[name][:41])
