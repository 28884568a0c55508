"""Stock transformers, on the dense checkpoint and on the upcycled one."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence
from transformers import AutoTokenizer, GenerationConfig

from tests.tensors import assert_near
from tests.unit_tests.upcycle.models import contents, load, logits, save_dense, upcycle

pytestmark = [pytest.mark.any_version, pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")]

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
MOE = {"llama": "Mixtral", "mistral": "Mixtral", "qwen2": "Qwen2Moe", "qwen3": "Qwen3Moe"}
CASES = {
    "llama's defaults": ("llama", {}, ""),
    "old rope": ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3, "head_dim": 16}, "--granularity 2"),
    "older rope": ("llama", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "num_key_value_heads": None}, ""),
    "new rope": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 70.0}, "hidden_act": "gelu"}, "--top-k 1"),
    "stray fields": ("llama", {"sliding_window": 5, "num_experts": 3, "tie_word_embeddings": True}, ""),
    "mistral's defaults": ("mistral", {"shard_size": "20KB"}, "--max-shard-size 30KB"),
    "mistral's window": ("mistral", {"sliding_window": 5}, "--experts 9 --top-k 6 --granularity 3"),
    "unused window": ("mistral", {"sliding_window": 5, "head_dim": 8, "layer_types": ["full_attention"] * 3}, ""),
    "qwen2's defaults": ("qwen2", {"qkv_bias": False, "decoder_sparse_step": 2}, ""),
    "qwen2's window": ("qwen2", WINDOW | {"max_window_layers": 1}, "--layers 0,2 --shared-expert-size 8"),
    "qwen2, tied": ("qwen2", {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": None}, ""),
    "qwen3's defaults": ("qwen3", {}, "--layers 1-2 --top-k 4 --granularity 4"),
    "qwen3's window": ("qwen3", WINDOW | {"max_window_layers": 0, "attention_bias": True}, ""),
    "qwen3's unused window": ("qwen3", WINDOW, ""),
}


@pytest.mark.parametrize(("kind", "fields", "flags"), CASES.values(), ids=CASES)
def test_the_logits_are_kept(tmp_path, kind, fields, flags):
    source = save_dense(tmp_path / "dense", kind, **fields)
    before = contents(source)
    upcycle(source, tmp_path / "moe", *flags.split())
    dense, moe = load(source), load(tmp_path / "moe")
    assert type(moe).__name__ == f"{MOE[kind]}ForCausalLM"
    assert_near(logits(moe), logits(dense))
    for name in ("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings", "tie_word_embeddings"):
        assert getattr(moe.config, name) == getattr(dense.config, name)
    assert contents(source) == before


def test_the_flags_shape_the_model_and_its_new_parts_can_learn(tmp_path):
    source = save_dense(tmp_path / "dense", "qwen2")
    flags = "--experts 6 --top-k 4 --granularity 2 --layers 1 --shared-expert-size 8"
    upcycle(source, tmp_path / "moe", *flags.split())
    model = load(tmp_path / "moe")
    assert [hasattr(layer.mlp, "experts") for layer in model.model.layers] == [False, True, False]
    block = model.model.layers[1].mlp
    assert (block.experts.down_proj.shape, block.gate.top_k) == ((6, 32, 24), 4)
    assert len(block.gate.weight.unique(dim=0)) == 3
    ids = torch.arange(16)[None]
    model(ids, labels=ids).loss.backward()
    assert block.shared_expert.down_proj.weight.grad.count_nonzero() == 32 * 8


def test_transformers_4_finds_its_spellings(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0}
    upcycle(save_dense(tmp_path / "dense", "qwen3", rope_parameters=rope | {"rope_theta": 70.0}), tmp_path / "moe")
    config = json.loads((tmp_path / "moe/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"], config["num_experts"]) == (70.0, rope, 8)


def test_shards_keep_the_limit_and_the_dtype_and_only_the_seed_changes_the_routers(tmp_path):
    source = save_dense(tmp_path / "dense", dtype=torch.bfloat16)
    upcycle(source, tmp_path / "whole")
    upcycle(source, tmp_path / "cut", "--max-shard-size", "20KB")
    upcycle(source, tmp_path / "other", "--seed", 1)
    whole, other = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "other"))
    shards = [load_file(path) for path in (tmp_path / "cut").glob("*.safetensors")]
    assert max(sum(tensor.nbytes for tensor in shard.values()) for shard in shards) in range(17_000, 20_001)
    torch.testing.assert_close({name: shard[name] for shard in shards for name in shard}, whole, rtol=0, atol=0)
    assert {tensor.dtype for tensor in whole.values()} == {torch.bfloat16}
    routers = [f"model.layers.{layer}.block_sparse_moe.gate.weight" for layer in range(3)]
    assert sorted(name for name in whole if not whole[name].equal(other[name])) == routers
    assert not whole[routers[0]].equal(whole[routers[1]])
    assert len({path.stat().st_mode for path in (tmp_path / "cut").iterdir()}) == 1


def test_what_is_left_out_is_named(tmp_path, capsys):
    source = save_dense(tmp_path / "dense", tie_word_embeddings=True)
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()  # as Qwen3's small models have
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    save_file(tensors, source / "model.safetensors")
    (source / "[red]notes.txt").touch()
    upcycle(source, tmp_path / "moe")
    said = capsys.readouterr().err
    assert all(words in said for words in ("1 rotary_emb.inv_freq", "Not copied: [red]notes.txt.", "no tokenizer"))
    assert_near(logits(load(tmp_path / "moe")), logits(load(source)))


def test_a_tokenizer_without_tokenizer_json_travels_with_its_templates(tmp_path):
    source = save_dense(tmp_path / "dense")
    (source / "vocab.json").write_text(json.dumps({"<|endoftext|>": 0, "a": 1, "b": 2, "Ġ": 3, "ab": 4, "Ġab": 5}))
    (source / "merges.txt").write_text("#version: 0.2\na b\nĠ ab\n", encoding="utf-8")
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (source / "chat_template.jinja").write_text("plain")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tools.jinja").write_text("with tools")
    GenerationConfig(do_sample=True, temperature=0.3).save_pretrained(source)
    upcycle(source, tmp_path / "moe")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "moe")
    assert tokenizer.encode("ab ab a") == [4, 5, 3, 1]
    assert tokenizer.chat_template == {"default": "plain", "tools": "with tools"}
    assert load(tmp_path / "moe").generation_config.temperature == 0.3


@pytest.mark.parametrize(
    ("model_type", "declared"),
    [
        ("llama", "GPT2Tokenizer"),
        ("llama", "LlamaTokenizer"),
        ("qwen2", "GPT2Tokenizer"),
        ("llama", "TokenizersBackend"),
    ],
)
def test_the_tokens_are_the_dense_models_whichever_class_transformers_picks(tmp_path, model_type, declared):
    """As SmolLM2's does, tokenizer.json splits off digits first. The classes have other rules, and ignore that one."""
    source = save_dense(tmp_path / "dense", model_type)
    space, split = ("▁", Metaspace()) if declared == "LlamaTokenizer" else ("Ġ", ByteLevel(add_prefix_space=False))
    words = ["<|endoftext|>", "a", "1", space, space * 2, "11"]
    rules = Tokenizer(BPE({word: token for token, word in enumerate(words)}, [(space, space), ("1", "1")]))
    rules.pre_tokenizer = Sequence([Digits(individual_digits=True), split])
    rules.save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": declared, "pad_token": words[0]}))
    upcycle(source, tmp_path / "moe")
    dense, moe = (AutoTokenizer.from_pretrained(folder) for folder in (source, tmp_path / "moe"))
    texts = ["a  11", "a   1<|endoftext|>", "1"]
    assert dict(moe(texts, padding=True)) == dict(dense(texts, padding=True))
    assert (moe.bos_token_id, moe.eos_token_id) == (dense.bos_token_id, dense.eos_token_id)
    if declared == "TokenizersBackend":  # which needs no mending
        assert contents(tmp_path / "moe")["tokenizer.json"] == contents(source)["tokenizer.json"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_windows_saved(tmp_path, encoding):
    source = save_dense(tmp_path / "dense", shard_size="20KB")
    upcycle(source, tmp_path / "expected")
    for path in (source / "config.json", source / "model.safetensors.index.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    upcycle(source, tmp_path / "moe")
    assert contents(tmp_path / "moe") == contents(tmp_path / "expected")
