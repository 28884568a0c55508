"""The flags that a conversion prints, given to stock Megatron, against transformers' logits."""

import random
import shutil

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from moekit import checkpoint
from tests.ranks import run_on_cpu
from tests.tensors import assert_near
from tests.unit_tests.checkpoint import released
from tests.unit_tests.checkpoint.files import assert_same
from tests.unit_tests.checkpoint.launching import configured_for_transformer_engine, launch
from tests.unit_tests.checkpoint.megatron_runs import HAS_TRAINING
from tests.unit_tests.checkpoint.released import TOKENS, VOCAB

pytestmark = pytest.mark.skipif(not HAS_TRAINING, reason="megatron-core 0.16.1 ships no argument parser")

LOCAL = {"transformer_impl": "local"}
# Only Transformer Engine itself has grouped experts.
FUSED = {"transformer_impl": "transformer_engine", "moe_grouped_gemm": False}


@pytest.fixture(autouse=True)
def _tokenizer(tmp_path):
    words = Tokenizer(models.WordLevel({str(token): token for token in range(41)}, "0"))  # fewer than the rows
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(tmp_path / "tokenizer")


def _check(tmp_path, name, spec, to, ranks=2, changes=None, **layout):
    source = released.save(tmp_path / "hf", name, **changes or {})
    plan = checkpoint.convert(source, tmp_path / "megatron", to, hints=checkpoint.Hints(args=spec), **layout)
    expected = released.logits(source)
    results = run_on_cpu(ranks, launch, tmp_path / "megatron", plan.notes, TOKENS)[-1]
    for logits, predicted in results:
        assert_near(logits[..., :VOCAB], expected)
        assert len(predicted) == released.config(source).get("num_nextn_predict_layers", 0)
        if predicted:  # the last rank has the last positions, and the very last has no next token
            own = predicted[0].transpose(0, 1)[:, :-1]
            assert_near(own, _predicted(source)[:, -own.shape[1] :])

    back = tmp_path / "back"
    checkpoint.convert(tmp_path / "megatron-run", back, "hf")
    assert released.config(back)["model_type"] == released.config(source)["model_type"]
    assert GenerationConfig.from_pretrained(back).eos_token_id == 0  # the job's tokenizer has another than the model

    shutil.rmtree(tmp_path / "megatron")
    alone = tmp_path / "alone"  # as on another machine, with no config.json to go by
    checkpoint.convert(tmp_path / "megatron-run", alone, "hf")
    assert released.config(alone)["eos_token_id"] == 0
    for folder in (back, alone):
        assert_same(released.weights(folder), released.weights(source))
        assert_near(released.logits(folder), expected)


@torch.no_grad()
def _predicted(source):
    """The MTP layer's output by its definition, with transformers' own decoder layer."""
    fields = released.config(source)
    layers = fields["num_hidden_layers"]
    stored = released.weights(source)
    own = {key.split(".", 3)[-1]: each for key, each in stored.items() if key.startswith(f"model.layers.{layers}.")}
    model = released.load(source).model

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], own[f"{name}.weight"], fields["rms_norm_eps"])

    embedded = norm(model.embed_tokens(TOKENS[:, 1:]), "enorm")
    hidden = norm(model(TOKENS).last_hidden_state[:, :-1], "hnorm")
    longer = released.transformers_config(fields | {"num_hidden_layers": layers + 1})
    predictor = AutoModelForCausalLM.from_pretrained(source, config=longer, trust_remote_code=False).model
    predictor.layers = predictor.layers[layers:]
    predictor.norm.weight.copy_(own["shared_head.norm.weight"])
    mixed = torch.cat([embedded, hidden], -1) @ own["eh_proj.weight"].T
    return predictor(inputs_embeds=mixed, use_cache=False).last_hidden_state


@pytest.mark.parametrize(
    ("name", "spec", "to", "layout"),
    [
        ("DeepSeek-V3", FUSED, "torch", {"pp": 2}),
        ("DeepSeek-V3", FUSED, "torch_dist", {"tp": 2, "ep": 2, "etp": 1}),
        ("Kimi-K2", LOCAL, "torch", {"tp": 2}),
        ("Moonlight", FUSED, "torch", {"tp": 2}),
        ("GLM-4.5", {}, "torch_dist", {"stage_layers": [2, 0]}),
        ("gpt-oss", {}, "torch", {"tp": 2, "ep": 2}),
        ("Granite", {}, "torch_dist", {"pp": 2}),
        ("Qwen3 with YaRN", {}, "torch", {"pp": 2, "virtual_stages": 2, "changes": {"num_hidden_layers": 4}}),
    ],
)
def test_stock_and_moekit_give_transformers_logits(tmp_path, name, spec, to, layout):
    _check(tmp_path, name, spec, to, **layout)


def test_the_flags_of_a_reshard_launch_what_megatron_saved(tmp_path):
    """They are of the layout alone, and follow the model's own. At TP 2, 49 rows of the vocabulary become 50."""
    source = released.save(tmp_path / "hf", "Mixtral", vocab_size=49)
    first = checkpoint.convert(source, tmp_path / "megatron", "torch_dist")
    run_on_cpu(2, launch, tmp_path / "megatron", first.notes, TOKENS)
    second = checkpoint.convert(tmp_path / "megatron-run", tmp_path / "resharded", "torch", tp=2, ep=2, etp=1)
    flags = first.notes[-1] + second.notes[-1].removeprefix("Run Megatron with")
    for logits, _ in run_on_cpu(2, launch, tmp_path / "resharded", [flags], TOKENS)[-1]:
        assert logits.shape[-1] == 50
        assert_near(logits[..., :49], released.logits(source))


@pytest.mark.parametrize(("name", "spec"), [("DeepSeek-V3", {}), ("gpt-oss", FUSED | {"moe_grouped_gemm": True})])
def test_the_flags_of_a_real_job_pass_megatrons_checks(tmp_path, name, spec):
    """In bf16 and with grouped experts, which is what a released model with latent attention gets unasked."""
    source = released.save(tmp_path / "hf", name, torch.bfloat16)
    plan = checkpoint.convert(source, tmp_path / "out", "torch_dist", ep=2, dry_run=True, hints=checkpoint.Hints(spec))
    found = run_on_cpu(2, configured_for_transformer_engine, tmp_path / "out", plan.notes)[0]
    assert found == ("transformer_engine", True, torch.bfloat16)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("seed", "name"), [(0, "DeepSeek-V3"), (4, "GLM-4.5-Air"), (5, "gpt-oss"), (6, "Mixtral")])
def test_so_they_do_in_any_layout(tmp_path, seed, name):
    draw = random.Random(seed)
    stages = draw.choice([[4], [4], [2, 2], [3, 1], [1, 1, 1, 1], [1, 2, 0, 1]])
    pp = min(len(stages), 2)
    tp = draw.choice([1, 2])
    etp = 1 if name == "gpt-oss" else draw.choice([1, tp])
    ep = draw.choice([size for size in (1, 2, 4) if 4 % (pp * etp * size) == 0])
    spec = draw.choice([LOCAL, FUSED]) | {"make_vocab_size_divisible_by": draw.choice([1, 5])}
    changes = {"num_hidden_layers": 4} | ({"layer_types": None} if name == "gpt-oss" else {})
    layout = {"tp": tp, "etp": etp, "ep": ep, "stage_layers": stages, "virtual_stages": len(stages) // pp}
    _check(tmp_path, name, spec, draw.choice(["torch", "torch_dist"]), 4, changes, **layout)
