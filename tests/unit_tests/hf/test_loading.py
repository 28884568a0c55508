"""Loading by path gives the model that was saved, with the experts that were asked for, or an error."""

import copy
import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import moekit
from tests.environment import need, needs
from tests.ranks import device
from tests.tensors import assert_near
from tests.unit_tests.conversion.models import FAMILIES, batch, dense, disturb, moe_layers
from tests.unit_tests.hf.families import some_text, tiny_model
from tests.unit_tests.hf.test_callback import trainer_for
from tests.unit_tests.hf.test_models import count_fused_ops

REFUSED = "Load this model with moekit.load_moefied"


@pytest.fixture(autouse=True)
def _registered():
    moekit.hf.register()


@pytest.fixture
def unregistered(monkeypatch):
    """transformers' own `from_pretrained`, as in a process without moekit."""
    stock = tf.PreTrainedModel.from_pretrained.__wrapped__
    monkeypatch.setattr(tf.PreTrainedModel, "from_pretrained", classmethod(stock))


def as_trl_loads(folder):
    config = tf.AutoConfig.from_pretrained(folder)
    architecture = getattr(tf, config.architectures[0])
    return architecture.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa", device_map=None)


def by_trainer(model, folder):
    need("accelerate")
    trainer_for(model, folder, logs=False, save_strategy="steps", save_steps=2).train()
    model.eval()
    return folder / "checkpoint-2"


def reloaded_and_saved(model, folder):
    moekit.save_moefied(model, folder / "first")
    moekit.load_moefied(folder / "first").save_pretrained(folder)


WRITERS = {
    "save_moefied": moekit.save_moefied,
    "save_pretrained": lambda model, folder: model.save_pretrained(folder),
    "Trainer": by_trainer,
    "again": reloaded_and_saved,
}
LOADERS = [
    AutoModelForCausalLM.from_pretrained,
    lambda folder: tf.LlamaForCausalLM.from_pretrained(folder, ignore_mismatched_sizes=True),
    lambda folder: tf.LlamaForCausalLM.from_pretrained(folder, config=tf.LlamaConfig.from_pretrained(folder)),
    as_trl_loads,
]


def converted(family="llama"):
    return disturb(moekit.moefy(dense(family), 4, layers=[1, 2]))


def assert_same_logits(loaded, model):
    assert torch.equal(loaded.to(device())(**batch()).logits, model(**batch()).logits)


@pytest.mark.usefixtures("unregistered")
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_transformers_alone_refuses_a_converted_model(write, tmp_path):
    folder = write(model := converted(), tmp_path) or tmp_path
    for load in (*LOADERS, tf.AutoModel.from_pretrained, tf.AutoModelForSequenceClassification.from_pretrained):
        with pytest.raises(ValueError, match=REFUSED):
            load(folder)
    config = tf.AutoConfig.from_pretrained(folder)
    assert type(config) is tf.LlamaConfig  # by which a tokenizer is chosen
    assert_same_logits(moekit.load_moefied(folder, config=config), model)


@pytest.mark.usefixtures("unregistered")
@pytest.mark.parametrize("family", ["gpt2", "bloom", "bert", "t5"])
def test_so_it_does_other_families_and_a_base_model(family, tmp_path):
    model = converted(family)
    for each in {model, model.base_model}:
        each.save_pretrained(tmp_path)
        with pytest.raises(ValueError, match=REFUSED):
            FAMILIES[family][0].from_pretrained(tmp_path)


def vision_and_text(text_config):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return tf.LlavaConfig(vision_config=tf.CLIPVisionConfig(image_size=14, **sizes), text_config=text_config)


@pytest.mark.usefixtures("unregistered")
def test_so_it_does_a_model_with_a_vision_tower_and_its_text_model(tmp_path):
    model = tf.LlavaForConditionalGeneration(vision_and_text(dense().config))
    moekit.moefy(model, 4).save_pretrained(tmp_path)
    for kind in (tf.LlavaForConditionalGeneration, tf.LlamaModel):  # the second reads only text_config
        with pytest.raises(ValueError, match=REFUSED):
            kind.from_pretrained(tmp_path)


@pytest.mark.usefixtures("unregistered")
def test_a_model_whose_text_model_alone_was_converted(tmp_path):
    model = tf.LlavaForConditionalGeneration(vision_and_text(dense().config)).to(device())
    disturb(moekit.moefy(model.model.language_model, 4))
    model.eval().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=REFUSED):
        type(model).from_pretrained(tmp_path)
    assert_same_logits(moekit.load_moefied(tmp_path), model)


@pytest.mark.parametrize("has_notice", [True, False], ids=["now", "0.1.0"])
def test_after_register_every_way_gives_the_converted_model(has_notice, tmp_path):
    moekit.save_moefied(model := converted(), tmp_path)
    if not has_notice:
        config = json.loads((tmp_path / "config.json").read_text())
        del config["fusion_config"]
        (tmp_path / "config.json").write_text(json.dumps(config))
    for load in (*LOADERS, lambda folder: LOADERS[0](folder, experts_implementation="moekit")):
        assert_same_logits(load(tmp_path), model)
    assert len(moe_layers(tf.AutoModelForSequenceClassification.from_pretrained(tmp_path))) == 2


def test_an_adapter_is_loaded_onto_its_converted_base_or_refused(tmp_path):
    from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model

    moekit.save_moefied(converted(), tmp_path / "base")
    lora = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["router"], task_type="CAUSAL_LM")
    model = get_peft_model(moekit.load_moefied(tmp_path / "base"), lora).to(device()).eval()
    for parameter in model.parameters():
        parameter.data.add_(parameter.requires_grad * 0.3 * torch.randn_like(parameter))
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), model)
    with pytest.raises(ValueError, match=r"add that with PeftModel\.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")


def test_save_pretrained_has_the_settings_of_that_moment(tmp_path):
    first = converted()
    second = copy.deepcopy(first)
    for model, k in ((first, 3), (second, 4)):
        model.model.layers[1].mlp.config.moe_router_topk = k
    for model in (first, second):
        model.save_pretrained(tmp_path)
        assert_same_logits(moekit.load_moefied(tmp_path), model)
    assert type(first.config.to_dict()["moekit"]) is dict


def llama4():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "intermediate_size_mlp": 8, "num_hidden_layers": 1}
    return tf.Llama4ForCausalLM(tf.Llama4TextConfig(vocab_size=40, head_dim=2, num_local_experts=2, **sizes))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (dense, "would do nothing: this LlamaForCausalLM has no experts"),
        (lambda: tiny_model("qwen3_moe", mlp_only_layers=[0, 1]), "would do nothing"),
        (llama4, r"does not reach model\.layers\.0\.feed_forward\.experts, a Llama4TextExperts"),
    ],
    ids=["dense", "an MoE family with no MoE layer", "experts outside the registry"],
)
def test_a_model_that_cannot_have_moekits_experts_says_so(build, message, tmp_path):
    model = build()
    model.save_pretrained(tmp_path)
    before = model.get_experts_implementation()
    for ask in (
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moekit"),
        lambda: AutoModelForCausalLM.from_config(copy.deepcopy(model.config), experts_implementation="moekit"),
        lambda: type(model)(tf.AutoConfig.from_pretrained(tmp_path, experts_implementation="moekit")),
        lambda: model.set_experts_implementation("moekit"),
    ):
        with pytest.raises(ValueError, match=message):
            ask()
    with pytest.raises(ValueError, match="would do nothing"):
        model.set_experts_implementation({"": "moekit"})
    assert model.get_experts_implementation() == before


@pytest.mark.parametrize("request_", ["moekit", {"text_config": "moekit"}], ids=str)
def test_a_dense_vision_tower_is_no_obstacle(request_, tmp_path):
    model = tf.LlavaForConditionalGeneration(vision_and_text(tiny_model("qwen3_moe").config))
    model.save_pretrained(tmp_path)
    model.set_experts_implementation(request_)
    for each in (model, type(model).from_pretrained(tmp_path, experts_implementation=request_)):
        assert count_fused_ops(each.to(device())(some_text()).logits) == 2


def save_in_fp8(model, folder):
    """As Qwen's are stored, with a scale for each block of each projection."""
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    model.save_pretrained(folder)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 8 for size in tensors[name].shape], 0.25)
        tensors[name] = (4 * tensors[name]).to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors")


@needs("accelerate")
def test_an_fp8_checkpoint_is_refused_as_it_loads_and_runs_dequantised(tmp_path, monkeypatch):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # it wants a GPU
    save_in_fp8(tiny_model("qwen3_moe"), tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    message = r"no quantised experts, but FP8Experts\.gate_up_proj is torch\.float8_e4m3fn"
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moekit")
    before = model.get_experts_implementation()
    with pytest.raises(ValueError, match=message):
        model.set_experts_implementation("moekit")
    assert model.get_experts_implementation() == before

    text, logits = some_text(), []
    for name in ("moekit", "eager"):
        options = {"quantization_config": tf.FineGrainedFP8Config(dequantize=True), "experts_implementation": name}
        logits.append(AutoModelForCausalLM.from_pretrained(tmp_path, **options).to(device())(text).logits)
    assert list(map(count_fused_ops, logits)) == [2, 0]
    assert_near(*logits)


def test_quantised_experts_that_ignore_the_option_are_refused():
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    model = tiny_model("gpt_oss")
    model.model.layers[1].mlp.experts = Mxfp4GptOssExperts(model.config)
    with pytest.raises(ValueError, match=r"does not reach model\.layers\.1\.mlp\.experts, a Mxfp4GptOssExperts"):
        model.set_experts_implementation("moekit")


def test_a_converted_model_loads_with_transformers_report(tmp_path):
    moekit.hf.register()
    (model := converted()).save_pretrained(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert_same_logits(loaded, model)
    assert not report["missing_keys"]
