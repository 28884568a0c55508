"""A refusal names its cause, and no failure leaves anything behind."""

import os
import resource
import shutil
import signal
from importlib import metadata

import pytest
import torch
from safetensors.torch import load_file, save_file

from moekit.checkpoint.files import safetensors as writer
from moekit.io.messages import RunError
from moekit.io.staging import staged_folder
from tests.unit_tests.upcycle.models import contents, edit_json, save_dense, upcycle

INDEX, NORM = "model.safetensors.index.json", "model.norm.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    save_dense(folder / "sharded", shard_size="20KB")
    return save_dense(folder / "single").parent


@pytest.fixture
def source(saved, tmp_path):
    return shutil.copytree(saved / "single", tmp_path / "dense")


def refused(source, message, *flags):
    with pytest.raises(RunError, match=message):
        upcycle(source, source.parent / "moe", *flags)
    assert os.listdir(source.parent) == [source.name]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mixtral"}, 'model_type "mixtral", but only llama'),
        ({"quantization_config": {"quant_method": "awq"}}, "has quantization_config"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "has auto_map"),
        ({"mlp_bias": True}, "has mlp_bias"),
        ({"attention_bias": True}, "has attention_bias"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "describes a LlamaForSequenceClassification"),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 1}, "Only some .* sliding window"),
        ({"hidden_size": "32"}, "transformers refuses .*hidden_size"),
        ({"rope_theta": float("nan")}, "has rope_theta NaN"),
        ({"hidden_act": "mine"}, "cannot build .*mine"),
        ({"intermediate_size": 40}, r"gate_proj.weight has shape \[48, 32\], but config.json implies \[40, 32\]"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers 1,000,000,000, which is over the limit of 4,096"),
        ({"num_hidden_layers": 10**9, "model_type": "qwen2"}, "over the limit of 4,096"),
        ({"num_labels": 10**9}, "num_labels 1,000,000,000, which is over the limit"),
        ({"num_hidden_layers": 4000}, "4,000 layers, but there are only 30 tensors"),
        ({"hidden_size": 2**30}, "config.json implies"),
        ({"num_hidden_layers": 2}, "holds model.layers.2.input_layernorm.weight, .* and 6 more"),
        ({"num_hidden_layers": 4}, "lacks model.layers.3.input_layernorm.weight, .* and 6 more"),
    ],
)
def test_configs(source, fields, message):
    edit_json(source / "config.json", **fields)
    refused(source, message)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--experts 2 --top-k 3", "--top-k 3 is more than --experts 2"),
        ("--top-k 0", "--top-k 0 must be"),
        ("--granularity 4", "--top-k 2 must be a multiple of --granularity 4"),
        ("--experts 5 --top-k 5 --granularity 5", "--granularity 5 must divide the dense MLP's width, 48"),
        ("--layers 0", "Mixtral has no dense layers"),
        ("--layers 1-3", "index 3 is out of range"),
        ("--layers 2-1", "rising ranges"),
        ("--shared-expert-size 8", "Mixtral has no shared expert"),
        ("--max-shard-size 5", "a size with a unit"),
    ],
)
def test_flags(source, flags, message):
    refused(source, message, *flags.split())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "[]", "should hold a JSON object"),
        ("config.json", "{\n,", "line 2, column 1: not valid JSON"),
        ("adapter_config.json", "{}", "PEFT adapter"),
        ("tokenizer_config.json", '{"auto_map": {"AutoTokenizer": ["mine.Tokenizer", null]}}', "has auto_map"),
    ],
)
def test_files(source, name, text, message):
    (source / name).write_text(text)
    refused(source, message)


def test_a_file_must_fit_in_memory(source, monkeypatch):
    monkeypatch.setattr(writer, "host_room", lambda: 2**20)
    refused(source, "needs at least 3 MiB, and the host has 1 MiB.*--max-shard-size", "--experts=64")
    upcycle(source, source.parent / "moe", "--experts=64", "--max-shard-size=1MB")


def test_weights_that_are_not_read(source):
    weights = source / "model.safetensors"
    save_file(load_file(weights) | {NORM: torch.ones(32, dtype=torch.int8)}, source / "new")
    (source / "new").replace(weights)
    refused(source, f"{NORM} is torch.int8. Quantised")
    weights.rename(source / "pytorch_model.bin")
    refused(source, "Pickles such as pytorch_model.bin")


def test_broken_shards_and_indexes(saved, tmp_path):
    source = shutil.copytree(saved / "sharded", tmp_path / "dense")
    shard = min(source.glob("*.safetensors"))
    names = list(load_file(shard))
    for weight_map, message in [
        ({NORM: f"../dense/{shard.name}"}, "points outside its folder"),
        ({NORM: str(shard)}, "points outside its folder"),
        ({NORM: 1}, "needs a weight_map"),
        ({NORM: shard.name}, f"lacks {NORM}, which"),
        ({names[0]: shard.name}, "does not place there"),
    ]:
        edit_json(source / INDEX, weight_map=weight_map)
        refused(source, message)
    os.truncate(shard, shard.stat().st_size - 1)
    refused(source, f"{shard.name} is truncated")
    shard.unlink()
    refused(source, f"{shard.name} is missing")


def test_places(source, tmp_path, monkeypatch):
    before, out = contents(source), tmp_path / "moe"
    out.mkdir()
    with pytest.raises(RunError, match=r"no folder .*absent"):
        upcycle(tmp_path / "absent", out)
    with pytest.raises(RunError, match="inside the model's folder"):
        upcycle(source, source / "moe")
    with pytest.raises(RunError, match="already exists"):
        upcycle(source, source)
    with monkeypatch.context() as patch:
        patch.chdir(out)
        with pytest.raises(RunError, match="the current folder"):
            upcycle(source, ".")
    (tmp_path / "link").symlink_to(out)
    upcycle(source, tmp_path / "link")
    assert (out / "model.safetensors").exists()
    assert contents(source) == before


def test_a_disk_that_fills(source):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        refused(source, "Cannot write model.safetensors: .*File too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_disk_without_room_is_refused_at_once(tmp_path):
    with pytest.raises(RunError, match=r"needs 1.0 EB, but its disk has"), staged_folder(tmp_path / "a/b", 10**18):
        pass
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_after_the_first_shard(source, monkeypatch, number):
    def save_and_signal(*arguments, **options):
        save_file(*arguments, **options)
        assert not (source.parent / "moe").exists()  # so a kill would leave nothing under that name either
        signal.raise_signal(number)

    monkeypatch.setattr(writer, "save_file", save_and_signal)
    previous = signal.signal(number, lambda *_: pytest.fail("The command does not handle the signal."))
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            upcycle(source, source.parent / "moe", "--max-shard-size", "20KB")
    finally:
        signal.signal(number, previous)
    assert os.listdir(source.parent) == [source.name]


def test_of_two_runs_the_first_to_finish_keeps_the_folder(source, tmp_path, capsys):
    with pytest.raises(RunError, match="already exists"), staged_folder(tmp_path / "moe", 0) as unfinished:
        upcycle(source, tmp_path / "moe")
    assert f"{unfinished} is from a run that was killed, or is still going" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["dense", "moe"]


def test_without_the_hf_extra(source, monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version(f"absent-{name}"))
    refused(source, r"none is installed. In moekit's folder: pip install '\.\[hf\]'")
