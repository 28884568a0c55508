"""The released models' folders to Megatron and back, against safetensors' own reading and stock transformers."""

import pytest
import torch

from moekit import checkpoint
from tests.ranks import run_on
from tests.tensors import assert_near
from tests.unit_tests.checkpoint import released
from tests.unit_tests.checkpoint.files import assert_same
from tests.unit_tests.checkpoint.released import CONFIGS, TOKENS, VOCAB

any_version = pytest.mark.any_version


def notes(plan):
    return " ".join(plan.notes)


@any_version
@pytest.mark.parametrize("name", CONFIGS)
def test_there_and_back_bit_for_bit(tmp_path, name):
    source = released.save(tmp_path / "hf", name, torch.bfloat16)
    checkpoint.convert(source, tmp_path / "files", "torch", tp=2, pp=2, ep=2)
    checkpoint.convert(tmp_path / "files", tmp_path / "dist", "torch_dist", tp=1, pp=1, ep=4)
    checkpoint.convert(tmp_path / "dist", tmp_path / "back", "hf")
    assert_same(released.weights(tmp_path / "back"), released.weights(source))
    assert released.config(tmp_path / "back") == released.config(source)
    assert released.load(tmp_path / "back").dtype == torch.bfloat16
    assert checkpoint.verify(source, tmp_path / "files")


@any_version
@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_from_the_arguments_alone_gives_the_same_logits(tmp_path, name):
    source = released.save(tmp_path / "hf", name)
    checkpoint.convert(source, tmp_path / "megatron", "torch_dist")
    (tmp_path / "megatron/release/huggingface/config.json").unlink()
    checkpoint.convert(tmp_path / "megatron", tmp_path / "back", "hf", stack_experts=True)
    assert_near(released.logits(tmp_path / "back"), released.logits(source))
    assert checkpoint.verify(source, tmp_path / "back")
    for field in {"router_aux_loss_coef", "aux_loss_alpha"} & CONFIGS[name].keys():
        assert released.config(tmp_path / "back")[field] == CONFIGS[name][field]


@pytest.mark.parametrize("name", ["DeepSeek-V3", "Moonlight", "GLM-4.5", "gpt-oss"])
def test_the_oldest_megatron_gives_the_same_logits(tmp_path, name):
    from tests.unit_tests.checkpoint.megatron_runs import HAS_TRAINING, logits

    if HAS_TRAINING:
        pytest.skip("test_launch.py covers this version, through its argument parser")
    source = released.save(tmp_path / "hf", name)
    hints = checkpoint.Hints(args={"transformer_impl": "local"})
    args = checkpoint.convert(source, tmp_path / "megatron", "torch_dist", tp=2, hints=hints).target.args
    for ours in (False, True):
        assert_near(
            run_on(2, logits, tmp_path / "megatron", args, TOKENS, ours)[0][..., :VOCAB], released.logits(source)
        )


@any_version
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Mixtral", ["router_aux_loss_coef=0.02 becomes", "--moe-aux-loss-coeff 0.02 ", "--padded-vocab-size 48 "]),
        ("DeepSeek-V3", ["only the expert bias will balance", "--transformer-impl transformer_engine", "not run"]),
        ("GLM-4.5", ["For 0.16.1, which has others, convert --to torch_dist"]),
        ("Kimi-K2", ["set args.beta_fast = 1.0", "seq_aux_loss --moe-aux-loss-coeff 0.001 "]),
        ("Moonlight", ["epsilon of 1e-05 in Megatron", "0.21 adds a norm to linear_q_proj"]),
    ],
)
def test_what_the_flags_carry_and_what_they_cannot(tmp_path, name, expected):
    said = notes(checkpoint.convert(released.save(tmp_path / "hf", name), tmp_path / "out", "torch", dry_run=True))
    assert [part for part in expected if part not in said] == []


@any_version
def test_a_note_says_that_stocks_local_norms_refuse_sequence_parallelism(tmp_path):
    """The tests' ranks mend those norms, so no launch shows it."""

    def warns(source, **options):
        plan = checkpoint.convert(tmp_path / source, tmp_path / "out", "torch_dist", dry_run=True, **options)
        return "Launch with `moekit run`" in notes(plan)

    checkpoint.convert(released.save(tmp_path / "hf", "Mixtral"), tmp_path / "trained", "torch")
    (tmp_path / "trained/release/huggingface/config.json").unlink()
    assert warns("hf", tp=2)
    assert warns("trained", tp=2)
    assert not warns("hf", ep=2)
    assert not warns("hf", tp=2, hints=checkpoint.Hints({"transformer_impl": "transformer_engine"}))


@any_version
def test_an_argument_that_the_tensors_contradict_is_named(tmp_path):
    def said(source, **args):
        return " ".join(checkpoint.read(tmp_path / source, checkpoint.Hints(args)).notes)

    checkpoint.convert(released.save(tmp_path / "hf", "GLM-4.5"), tmp_path / "megatron", "torch_dist")
    assert "they show mtp_num_layers=1." in said("megatron", mtp_num_layers=0, hidden_size=16)
    assert "they show moe_ffn_hidden_size=8." in said("hf", moe_ffn_hidden_size=4)
    assert "they show" not in said("hf", mtp_num_layers=0)


@any_version
def test_mtp_layers_may_be_absent_or_unwanted_and_their_copies_must_agree(tmp_path, refusal):
    source = released.save(tmp_path / "hf", "GLM-4.5")
    whole = released.weights(source)
    fields = released.config(source)
    hints = checkpoint.Hints(args={"mtp_num_layers": 0})
    plan = checkpoint.convert(source, tmp_path / "unwanted", "torch", hints=hints)
    assert not plan.target.has_mtp
    assert "--mtp-num-layers" not in notes(plan)

    for absent in ("embed_tokens", "shared_head.head"), ("",):
        starts = tuple(f"model.layers.2.{each}" for each in absent)
        tensors = {key: each for key, each in whole.items() if not key.startswith(starts)}
        released.rewrite(source, tensors, fields)
        checkpoint.convert(source, tmp_path / f"megatron{len(absent)}", "torch_dist")
        checkpoint.convert(tmp_path / f"megatron{len(absent)}", back := tmp_path / f"back{len(absent)}", "hf")
        assert_same(released.weights(back), tensors)
        assert released.config(back) == fields
    assert "1 MTP layers are left out" in checkpoint.inspect(source)

    released.rewrite(source, whole | {"model.layers.2.shared_head.head.weight": -whole["lm_head.weight"]}, fields)
    assert "to the head, but they differ" in refusal("convert", source, tmp_path / "out", "--to", "torch")


@any_version
@pytest.mark.parametrize(
    "fields",
    [{"original_max_position_embeddings": 16}, {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}],
    ids=["outside the parameters too", "nowhere"],
)
def test_yarns_original_length_is_the_one_that_transformers_takes(tmp_path, fields):
    source = released.save(tmp_path / "hf", "Qwen3 with YaRN", **fields)
    expected = released.load(source).config.rope_parameters["original_max_position_embeddings"]
    assert checkpoint.read(source).args["yarn_original_max_position_embeddings"] == expected != 64


@any_version
def test_every_default_that_is_taken_is_named(tmp_path):
    """The checkpoint has lost three of its settings, so the config.json that it keeps no longer describes it."""
    checkpoint.convert(released.save(tmp_path / "hf", "DeepSeek-V3"), tmp_path / "megatron", "torch_dist")
    assert "defaults" not in notes(checkpoint.convert(tmp_path / "megatron", tmp_path / "out", "hf", dry_run=True))
    lost = {"moe_router_topk_scaling_factor": 1.0, "moe_router_num_groups": None, "moe_router_group_topk": None}
    common = torch.load(path := tmp_path / "megatron/release/common.pt", weights_only=False)
    for name in lost:
        delattr(common["args"], name)
    torch.save(common, path)
    said = notes(checkpoint.convert(tmp_path / "megatron", tmp_path / "out", "hf", dry_run=True))
    assert [name for name, value in lost.items() if f"{name}={value}" not in said] == []


@any_version
def test_a_name_on_the_hub_is_refused_before_its_weights_come_and_a_local_path_is_never_sent(tmp_path, monkeypatch):
    asked = []

    def snapshot_download(name, allow_patterns, revision):
        asked.extend(allow_patterns)
        return released.save(tmp_path / "cache", "Granite", attention_bias=True)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for mistyped in ("runs/absent", "absent", "./owner/model", "a/b/c"):
        with pytest.raises(checkpoint.RunError, match="no such folder"):
            checkpoint.read(mistyped)
    assert not asked
    with pytest.raises(checkpoint.RunError, match="owner/model has attention_bias true"):
        checkpoint.read("owner/model")
    assert "config.json" in asked
    assert "model.safetensors" not in asked


@any_version
def test_granites_experts_are_read_under_transformers_own_names_too(tmp_path):
    source = released.save(tmp_path / "hf", "Granite")
    released.load(source).save_pretrained(tmp_path / "own", save_original_format=False)
    assert released.weights(tmp_path / "own").keys() != released.weights(source).keys()
    assert checkpoint.verify(source, tmp_path / "own")


_YARN = CONFIGS["DeepSeek-V3"]["rope_scaling"]


@any_version
@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("DeepSeek-V3", {"topk_group": 1}, "by its best 2 experts, and Megatron by its best 4 // 1"),
        ("DeepSeek-V3", {"norm_topk_prob": False}, "norm_topk_prob false, but Megatron normalises"),
        ("DeepSeek-V3", {"scoring_func": "softmax"}, "only sigmoid is converted"),
        ("DeepSeek-V3", {"rope_interleave": False}, "rope_interleave false"),
        ("DeepSeek-V3", {"rope_scaling": _YARN | {"mscale": None}}, "only if both it and mscale_all_dim are set"),
        ("DeepSeek-V3", {"rope_scaling": _YARN | {"attention_factor": 2}}, "attention_factor 2"),
        ("GLM-4.5", {"rope_scaling": _YARN}, 'rope_type "yarn", but for this family'),
        ("GLM-4.5", {"is_causal": False}, "is_causal false, but only true"),
        ("GLM-4.5", {"first_k_dense_replace": 2}, "leaves no layer with experts"),
        ("GLM-4.5", {"auto_map": {"AutoModel": "own.Model"}}, "has auto_map"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "only 1.702 is converted"),
        ("gpt-oss", {"layer_types": ["full_attention"]}, "for each of 2 layers"),
    ],
)
def test_what_megatron_would_compute_differently_is_refused(tmp_path, refusal, name, fields, message):
    (tmp_path / "hf").mkdir()
    released.rewrite(tmp_path / "hf", {}, CONFIGS[name] | fields)
    assert message in refusal("convert", tmp_path / "hf", tmp_path / "out", "--to", "torch")


@any_version
def test_what_no_family_has_is_refused_all_at_once(tmp_path, refusal):
    source = released.save(tmp_path / "hf", "gpt-oss")
    assert "only at expert TP 1" in refusal("convert", source, tmp_path / "out", "--to", "torch", "--tp=2", "--etp=2")
    assert "cannot be cut" in refusal(
        "convert",
        released.save(tmp_path / "odd", "Mixtral", intermediate_size=5),
        tmp_path / "out",
        "--to",
        "torch_dist",
        "--tp=2",
    )
    checkpoint.convert(source, tmp_path / "megatron", "torch")
    wrong = ["glu_linear_offset=0.5", "attn_logit_softcapping=30", "mscale=2", "moe_expert_capacity_factor=1.5"]
    message = refusal(
        "convert", tmp_path / "megatron", tmp_path / "out", "--to", "hf", *(f"--arg={each}" for each in wrong)
    )
    assert [part for part in ("The nearest is GptOss", *wrong) if part not in message] == []
