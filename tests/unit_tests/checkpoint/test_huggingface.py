"""Hugging Face to Megatron and back, against transformers' logits and safetensors' own reading of the files."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from moekit import checkpoint
from tests.ranks import run_on
from tests.tensors import assert_near
from tests.unit_tests.checkpoint.files import assert_same, random_model, save, states

SIZES = {
    **{"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2},
    **{"intermediate_size": 24, "vocab_size": 31, "max_position_embeddings": 64, "rms_norm_eps": 0.01},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
MODELS = {
    "mixtral": {"num_local_experts": 4, "sliding_window": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 8, "mlp_only_layers": [0]},
    "qwen3_moe": EXPERTS | {"head_dim": 8, "norm_topk_prob": True, "tie_word_embeddings": True},
    "llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}, "head_dim": 16},
}
TOKENS = torch.randint(31, (2, 8), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _save(folder, family, stacked=False, **fields):
    """Returns the logits."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | MODELS[family] | fields)).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    model.save_pretrained(folder, save_original_format=not stacked, max_shard_size="20KB")
    return model(TOKENS).logits


def weights(folder):
    return {key: each for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}


@pytest.mark.parametrize(
    ("family", "stacked", "to", "layout"),
    [
        ("mixtral", False, "torch", {"ep": 2}),
        ("mixtral", True, "torch_dist", {"tp": 2}),
        ("qwen2_moe", False, "torch_dist", {"ep": 2}),
        ("qwen3_moe", True, "torch", {"tp": 2}),
        ("llama", False, "torch", {}),
    ],
)
def test_the_same_logits_in_megatron_and_the_same_bits_back(tmp_path, family, stacked, to, layout):
    from tests.unit_tests.checkpoint.megatron_runs import logits

    expected = _save(tmp_path / "hf", family, stacked)
    args = checkpoint.convert(tmp_path / "hf", tmp_path / "megatron", to, **layout).target.args
    for ours in (False, True)[: 1 + (family != "llama")]:
        assert_near(run_on(2, logits, tmp_path / "megatron", args, TOKENS, ours)[0][..., :31], expected)

    checkpoint.convert(tmp_path / "megatron", tmp_path / "back", "hf", stack_experts=stacked, max_shard_bytes=20_000)
    assert_same(weights(tmp_path / "back"), weights(tmp_path / "hf"))
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "back" / name).read_text()) == json.loads((tmp_path / "hf" / name).read_text())
    assert checkpoint.verify(tmp_path / "hf", tmp_path / "megatron")


@pytest.mark.any_version
@pytest.mark.parametrize(
    ("family", "fields"),
    [*((family, {}) for family in MODELS), ("qwen2_moe", {"shared_expert_intermediate_size": 0, "qkv_bias": False})],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@torch.no_grad()
def test_a_config_from_megatrons_arguments_alone(tmp_path, family, fields):
    """As after training, when the checkpoint has no config.json with it."""
    expected = _save(tmp_path / "hf", family, **fields)
    checkpoint.convert(tmp_path / "hf", tmp_path / "megatron", "torch", pp=2, tp=2)
    (tmp_path / "megatron/release/huggingface/config.json").unlink()
    checkpoint.convert(tmp_path / "megatron", tmp_path / "back", "hf")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(report.values())
    assert_near(model(TOKENS).logits, expected)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@torch.no_grad()
def test_a_model_that_megatron_trained_has_its_logits_in_transformers(tmp_path):
    from tests.unit_tests.checkpoint.megatron_runs import EP, MODEL, logits, train_and_save

    model = MODEL | {"num_layers": 2, "normalization": "RMSNorm", "position_embedding_type": "rope", EP: 2}
    model |= {"vocab_size": 31, "layernorm_epsilon": 0.01, "moe_router_topk": 2, "moe_router_pre_softmax": True}
    run_on(2, train_and_save, tmp_path / "megatron", model)
    checkpoint.convert(tmp_path / "megatron", tmp_path / "hf", "hf", drop_optimizer=True)
    expected = run_on(2, logits, tmp_path / "megatron", model, TOKENS, False)[0][..., :31]
    assert_near(AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(TOKENS).logits, expected)


def _edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps(config, indent=1).replace("\n", "\r\n"), "utf-8-sig")


@pytest.mark.any_version
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type "gpt2", but only llama'),
        ({"num_local_experts": 3}, "no place for model.layers.0.block_sparse_moe.experts.3.w1.weight"),
        ({"num_local_experts": 5}, "lacks model.layers.0.block_sparse_moe.experts.4.w1.weight"),
        ({"num_local_experts": 10**9}, "over the limit"),
        ({"num_local_experts": 2**17}, "131,072 experts in a layer, which is over the limit of 65,536"),
        ({"num_hidden_layers": 1e9}, "over the limit of 4,096"),
        ({"thinker_config": {"text_config": {"n_layer": 10**9}}}, "over the limit of 4,096"),
        ({"num_key_value_heads": 4}, "k_proj.weight is [8, 16], but"),
        ({"hidden_size": "16"}, 'hidden_size to be a positive whole number, and has "16"'),
        ({"rope_parameters": {"rope_type": "dynamic"}}, 'rope_type "dynamic", but for this family Megatron has only'),
        ({"hidden_act": "gelu"}, "only silu"),
        ({"tie_word_embeddings": True}, "ties lm_head.weight to the embedding, but they differ"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, refusal, fields, message):
    _save(tmp_path / "hf", "mixtral")
    _edit_config(tmp_path / "hf", **fields)
    assert message in refusal("convert", tmp_path / "hf", tmp_path / "out", "--to", "torch")


@pytest.mark.any_version
def test_what_transformers_cannot_hold_is_refused(tmp_path, command, refusal):
    _save(tmp_path / "hf", "mixtral")
    _edit_config(tmp_path / "hf")
    assert "has no parallel layout" in refusal("reshard", tmp_path / "hf", tmp_path / "out", "--tp", 2)
    for wrong, message in {"num_layers=1": "but has [0, 1]", "vocab_size=30": "not the model's 31"}.items():
        assert message in refusal("convert", tmp_path / "hf", tmp_path / "out", "--to", "torch", "--arg", wrong)
    assert command("convert", tmp_path / "hf", tmp_path / "megatron", "--to", "torch")[0] == 0
    back = ("convert", tmp_path / "megatron", tmp_path / "out", "--to", "hf")
    assert "moe_router_score_function=sigmoid" in refusal(*back, "--arg", "moe_router_score_function=sigmoid")
    assert "moe_router_group_topk=1" in refusal(*back, "--arg", "moe_router_group_topk=1")

    trained = ("convert", save(tmp_path / "trained", states(random_model(1))), *back[2:])
    assert "no place for it. To go on without, pass --drop-optimizer" in refusal(*trained)
    assert "--arg normalization=VALUE" in refusal(*trained, "--drop-optimizer")


@pytest.mark.any_version
def test_a_stray_tensor_is_refused_and_rotary_frequencies_are_not(tmp_path, refusal):
    _save(tmp_path / "hf", "llama")
    stored = weights(tmp_path / "hf") | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    save_file(stored, tmp_path / "hf/model.safetensors")
    assert "Left out model.layers.0.self_attn.rotary_emb.inv_freq" in checkpoint.inspect(tmp_path / "hf")
    save_file(stored | {"score.weight": torch.ones(2)}, tmp_path / "hf/model.safetensors")
    assert "no place for score.weight" in refusal("inspect", tmp_path / "hf")
