"""Checkpoints as Megatron-Bridge saves them: with no `args`, and a run_config.yaml that describes the model."""

import json
import shutil

import pytest
import torch
import yaml
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from moekit import checkpoint
from tests.tensors import assert_near
from tests.unit_tests.checkpoint import released
from tests.unit_tests.checkpoint.files import assert_same
from tests.unit_tests.checkpoint.test_huggingface import TOKENS, _save

pytestmark = pytest.mark.any_version

LAYOUT = "pipeline_model_parallel_layout"
LAYOUT_CLASS = "megatron.core.transformer.pipeline_parallel_layer_layout.PipelineParallelLayerLayout"
PROVIDERS = "megatron.bridge.models."
GPT = {
    "_target_": f"{PROVIDERS}gpt_provider.GPTModelProvider",
    "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
    "transformer_layer_spec": {"_call_": False, "_target_": f"{PROVIDERS}gpt_provider.default_layer_spec"},
    "params_dtype": {"_call_": False, "_target_": "torch.float32"},
    **{"gated_linear_unit": True, "normalization": "RMSNorm", "position_embedding_type": "rope", "rotary_percent": 1.0},
    **{"num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4, "num_query_groups": 2},
    **{"share_embeddings_and_output_weights": False, "should_pad_vocab": False, "make_vocab_size_divisible_by": 128},
    **{"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "pipeline_model_parallel_layout": None},
    **{"seq_length": 64, "window_size": None, "transformer_impl": "transformer_engine", "moe_grouped_gemm": True},
    **{"moe_router_score_function": "softmax", "moe_router_pre_softmax": False, "rope_scaling": False},
}
LLAMA = GPT | {"vocab_size": 31, "kv_channels": 16, "layernorm_epsilon": 0.01, "rotary_base": 500000.0}
OLDER_LLAMA = LLAMA | {
    "_target_": f"{PROVIDERS}llama.llama_provider.Llama31ModelProvider",
    **{"scale_factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192},
}
NEWER_LLAMA = LLAMA | {"rope_scaling": True, "rope_scaling_factor": 32.0}
MODULE_SPEC = {"_target_": "megatron.core.transformer.spec_utils.ModuleSpec"}
MODELS = {
    "DeepSeek-V3": {
        **GPT,
        "_target_": f"{PROVIDERS}mla_provider.MLAModelProvider",
        "transformer_layer_spec": {
            "_partial_": True,
            "_target_": "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec",
        },
        **{"vocab_size": 48, "layernorm_epsilon": 1e-6, "rotary_base": 10000, "num_query_groups": 4},
        **{"multi_latent_attention": True, "qk_head_dim": 6, "qk_pos_emb_head_dim": 16, "v_head_dim": 10},
        **{"rope_type": "yarn", "rotary_scaling_factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
        **{"yarn_mscale": None, "yarn_rotary_scaling_factor": 2.0},  # which latent attention does not read
        **{"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096, "mtp_num_layers": 1},
        **{"num_moe_experts": 8, "moe_router_topk": 4, "moe_router_num_groups": 4, "moe_router_group_topk": 2},
        **{"moe_router_score_function": "sigmoid", "moe_router_pre_softmax": True, "moe_layer_freq": [0, 1]},
        "moe_router_topk_scaling_factor": 2.5,
        "pipeline_model_parallel_size": 2,
        "pipeline_model_parallel_layout": [["embedding", "decoder", "decoder"], ["mtp", "loss"]],
    },
    "gpt-oss": {
        **GPT,
        "activation_func": {"_call_": False, "_target_": "megatron.core.fusions.fused_bias_geglu.quick_gelu"},
        **{"vocab_size": 48, "hidden_size": 32, "kv_channels": 16, "layernorm_epsilon": 1e-5, "rotary_base": 150000},
        **{"position_embedding_type": "yarn", "rotary_scaling_factor": None, "yarn_rotary_scaling_factor": 32.0},
        **{"yarn_original_max_position_embeddings": 4096, "yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0},
        **{"yarn_mscale": None, "yarn_mscale_all_dim": None, "yarn_correction_range_round_to_int": False},
        **{"window_size": [2, 0], "window_attn_skip_freq": 2, "softmax_type": "learnable", "add_bias_linear": True},
        **{"activation_func_clamp_value": 7.0, "glu_linear_offset": 1.0, "num_moe_experts": 4, "moe_router_topk": 2},
    },
}


def as_bridge_saves(source, model):
    folder = source.with_name("bridge")
    checkpoint.convert(source, folder, "torch_dist", hints=checkpoint.Hints({"transformer_impl": "transformer_engine"}))
    shutil.rmtree(folder / "release/huggingface")
    torch.save({"checkpoint_version": 3.0}, folder / "release/common.pt")
    describe(folder, model)
    return folder


def describe(folder, model):
    (folder / "release/run_config.yaml").write_text(yaml.safe_dump({"model": model}))


@pytest.mark.parametrize(
    "model",
    [
        OLDER_LLAMA,
        NEWER_LLAMA,
        {"_target_": "megatron.training.models.gpt.GPTModelConfig", "transformer": NEWER_LLAMA | {"_target_": "Any"}},
    ],
    ids=["scale_factor", "rope_scaling", "nested"],
)
@torch.no_grad()
def test_a_llama_needs_no_argument_and_keeps_its_rope_scaling(tmp_path, model):
    expected = _save(tmp_path / "hf", "llama")
    checkpoint.convert(as_bridge_saves(tmp_path / "hf", model), tmp_path / "back", "hf")
    assert released.config(tmp_path / "back")["rope_scaling"]["factor"] == 32
    assert_near(released.load(tmp_path / "back")(TOKENS).logits, expected)


@pytest.mark.parametrize("name", MODELS)
def test_nor_do_the_newer_families_even_after_resharding(tmp_path, name):
    source = released.save(tmp_path / "hf", name)
    folder = as_bridge_saves(source, MODELS[name])
    assert checkpoint.read(folder).layout.stage_layers == ((2, 0) if name == "DeepSeek-V3" else (2,))
    checkpoint.convert(folder, tmp_path / "files", "torch", tp=2, pp=1)
    rewritten = yaml.safe_load((tmp_path / "files/release/run_config.yaml").read_text())["model"]
    changes = {
        "tensor_model_parallel_size": 2,
        "pipeline_model_parallel_size": 1,
        "pipeline_model_parallel_layout": None,
    }
    assert rewritten == MODELS[name] | changes
    checkpoint.convert(tmp_path / "files", tmp_path / "back", "hf")
    assert_near(released.logits(tmp_path / "back"), released.logits(source))


def test_a_pipeline_layout_that_was_saved_without_its_stages_stops_nothing(tmp_path):
    """Older Bridges write the class of the finished layout, and not what it holds."""
    stub = {"_call_": True, "_target_": LAYOUT_CLASS}
    model = MODELS["DeepSeek-V3"] | {"num_layers": 3, "moe_layer_freq": [0, 1, 1], LAYOUT: stub}
    source = released.save(tmp_path / "hf", "DeepSeek-V3", num_hidden_layers=3)
    folder = as_bridge_saves(source, model)
    assert f"--arg {LAYOUT}=" in checkpoint.convert(folder, tmp_path / "back", "hf").notes[0]
    assert_same(released.weights(tmp_path / "back"), released.weights(source))
    assert "--pipeline-model-parallel-layout 'Ett|tmL'" in checkpoint.reshard(folder, tmp_path / "ep2", ep=2).notes[-1]
    checkpoint.reshard(folder, tmp_path / "pp3", pp=3)
    assert yaml.safe_load((tmp_path / "pp3/release/run_config.yaml").read_text())["model"][LAYOUT] is None

    told = checkpoint.read(folder, checkpoint.Hints({LAYOUT: "Et|ttmL"}))
    assert told.layout.stage_layers == (1, 2)
    assert "as even as" not in " ".join(told.notes)


def test_yarns_range_is_not_rounded_where_the_field_is_null(tmp_path):
    """That is Bridge's default, and GPTModel takes it as false."""
    source = released.save(tmp_path / "hf", "gpt-oss")
    folder = as_bridge_saves(source, MODELS["gpt-oss"] | {"yarn_correction_range_round_to_int": None})
    checkpoint.convert(folder, tmp_path / "back", "hf")
    assert released.config(tmp_path / "back")["rope_scaling"]["truncate"] is False


def test_an_argument_that_the_description_lacks_is_named(tmp_path):
    _save(tmp_path / "hf", "llama")
    hints = checkpoint.Hints({"rope_scaling": False, "rotary_base": 5})  # Megatron's name is use_rope_scaling
    notes = checkpoint.read(as_bridge_saves(tmp_path / "hf", NEWER_LLAMA), hints).notes
    assert notes == ("--arg adds rope_scaling to the saved arguments.",)


def test_a_hugging_face_tokenizer_goes_with_the_model(tmp_path):
    _save(tmp_path / "hf", "llama")
    folder = as_bridge_saves(tmp_path / "hf", NEWER_LLAMA)
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="b").save_pretrained(folder / "release/tokenizer")
    (folder / "release/tokenizer/config.json").write_text("{}")
    said = " ".join(checkpoint.convert(folder, tmp_path / "back", "hf").notes)
    assert AutoTokenizer.from_pretrained(tmp_path / "back").eos_token_id == 1
    assert checkpoint.verify(folder, tmp_path / "back")
    assert released.config(tmp_path / "back")["eos_token_id"] == 1
    assert "Not copied: tokenizer/config.json." in said

    (folder / "release/tokenizer/tokenizer_config.json").unlink()  # Bridge also calls tiktoken's file tokenizer.json
    assert "no tokenizer to copy" in " ".join(checkpoint.convert(folder, tmp_path / "other", "hf").notes)
    assert not (tmp_path / "other/tokenizer.json").exists()


def test_verify_sees_a_lost_setting(tmp_path):
    _save(tmp_path / "hf", "llama")
    folder = as_bridge_saves(tmp_path / "hf", OLDER_LLAMA)
    assert checkpoint.verify(folder, tmp_path / "hf")
    fields = released.config(tmp_path / "hf") | {"rope_parameters": {"rope_theta": 5e5}}
    (tmp_path / "hf/config.json").write_text(json.dumps(fields))
    assert checkpoint.verify(folder, tmp_path / "hf").differences == (
        "The model's use_rope_scaling is True and False.",
    )
    assert checkpoint.verify(folder, tmp_path / "hf", weights_only=True)


def test_a_setting_is_refused_or_asked_for_by_name_and_never_guessed(tmp_path, command, refusal):
    _save(tmp_path / "hf", "llama")
    folder = as_bridge_saves(tmp_path / "hf", OLDER_LLAMA)
    convert = ("convert", folder, tmp_path / "out", "--to", "hf")
    for fields, message in [
        ({"old_context_len": 4096}, "old_context_len=4096"),
        ({"seq_len_interpolation_factor": 2}, "rotary_seq_len_interpolation_factor=2"),
        ({"activation_func": {"_target_": "torch._C._nn.gelu"}}, "swiglu=false"),
        ({"_target_": f"{PROVIDERS}gemma.gemma_provider.GemmaModelProvider"}, f"model_provider={PROVIDERS}gemma"),
        ({"transformer_layer_spec": {"_target_": f"{PROVIDERS}exaone.layer_spec"}}, f"spec={PROVIDERS}exaone"),
        ({"_target_": "own.models.llama.llama_provider.Provider"}, "model_provider=own.models"),
        ({"_target_": f"{PROVIDERS}kimi.kimi_k3_provider.KimiK3ModelProvider"}, f"model_provider={PROVIDERS}kimi"),
        ({"transformer_layer_spec": {"_target_": f"{PROVIDERS}llama.llama4_utils.spec"}}, f"spec={PROVIDERS}llama"),
        ({"transformer_layer_spec": "own.spec"}, "spec=own.spec"),
        ({"mtp_layer_spec": {"_target_": "own.mtp_spec"}}, "spec=own.mtp_spec"),
        ({"transformer_layer_spec": MODULE_SPEC | {"module": {"_target_": "own.Layer"}}}, "spec=own.Layer"),
        ({"softmax_scale": {"_target_": "own.scale"}}, "softmax_scale is 'an object in run_config.yaml'"),
        ({"rotary_percent": {"of_heads": 0.5}}, "rotary_percent is 'an object in run_config.yaml'"),
        ({"rotary_base": "high"}, "rotary_base is 'high', but should be a number"),
        ({"pipeline_model_parallel_layout": [["encoder"]]}, "should list each stage's parts"),
    ]:
        describe(folder, OLDER_LLAMA | fields)
        assert message in refusal(*convert)

    describe(folder, OLDER_LLAMA)
    assert "spec=plugin get_spec would be null" in refusal(*convert, '--arg=spec=["plugin", "get_spec"]')
    assert command(*convert, "--dry-run", '--arg=spec=["moekit.megatron.ready", "gpt_layer_spec"]')[0] == 0

    lacking = ("layernorm_epsilon", "normalization", "rotary_base")
    describe(folder, {name: each for name, each in LLAMA.items() if name not in (*lacking, "rope_scaling")})
    assert " ".join(f"--arg {name}=VALUE" for name in lacking) in refusal(*convert)
    status, _, err = command(*convert, *(f"--arg={name}={LLAMA[name]}" for name in lacking))
    assert (status, "use_rope_scaling=False" in err.partition("defaults are taken")[2]) == (0, True)
