import codecs
import json

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import moekit
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, randn
from tests.unit_tests.conversion.models import CosineRouter, OwnMLP, batch, dense, disturb, moe_layers


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    for ours, theirs in zip(moe_layers(actual).values(), moe_layers(expected).values(), strict=True):
        assert (ours.config, type(ours.router), ours.dropout) == (theirs.config, type(theirs.router), theirs.dropout)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"granularity": 2, "shared_expert_size": 4}),
        ("gpt2", {"gate": "noisy", "layers": [3]}),
        ("bloom", {"gate": "switch", "moe_expert_capacity_factor": 2.0}),
        ("bert", {"init": "fresh", "layers": [0, 2]}),
        ("t5", {"gate": "gshard"}),
    ],
)
def test_a_model_comes_back_whole(family, options, tmp_path):
    model = disturb(moekit.moefy(dense(family), 4, **options))
    next(iter(moe_layers(model).values())).config.moe_aux_loss_coeff = 0.5  # on a live config
    moekit.save_moefied(model, tmp_path, max_shard_size="20KB")
    loaded = moekit.load_moefied(tmp_path).to(device())
    assert_same(loaded, model)
    assert torch.equal(loaded(**batch()).logits, model(**batch()).logits)
    assert_same(moekit.load_moefied(tmp_path, dense(family)), model)


def test_save_pretrained_is_enough_and_the_expert_bias_stays_in_fp32(tmp_path):
    options = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    model = disturb(moekit.moefy(dense(), **options))
    model.model.layers[0].mlp.router.expert_bias.fill_(1.001)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path)
    loaded = moekit.load_moefied(tmp_path, dtype=torch.bfloat16).to(device())
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)
    assert loaded.generate(batch()["input_ids"]).shape == (3, 9)
    assert len(loaded(**batch(), output_hidden_states=True).hidden_states) == 5


def test_sizes_that_the_files_cannot_hold_are_refused_before_anything_is_built(tmp_path):
    moekit.save_moefied(moekit.moefy(dense(), 4), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 10**9}))
    with pytest.raises(ValueError, match="num_hidden_layers 1,000,000,000, which is over the limit"):
        moekit.load_moefied(tmp_path)
    config["moekit"]["groups"][0]["config"]["num_moe_experts"] = 10**9
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"num_moe_experts=1000000000, .* more than all the [\d,]+ saved values"):
        moekit.load_moefied(tmp_path)


def test_t5_in_fp16_keeps_its_mlps_wide(tmp_path):
    dense("t5").save_pretrained(tmp_path / "dense")
    model = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "dense", dtype=torch.float16)
    expected = model.to(device())(**batch()).logits
    moekit.save_moefied(moekit.moefy(model), tmp_path / "moe")
    loaded = moekit.load_moefied(tmp_path / "moe").to(device())
    assert {layer.experts.weight2.dtype for layer in moe_layers(loaded).values()} == {torch.float32}
    assert_near(loaded(**batch()).logits, expected, torch.float16)


def test_another_head(tmp_path):
    model = disturb(moekit.moefy(dense()))
    model.save_pretrained(tmp_path)
    assert_same(moekit.load_moefied(tmp_path, transformers.LlamaModel).to(device()), model.model)


def own_model():
    model = nn.Sequential(nn.Linear(8, 8), OwnMLP(), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model[3].weight = model[0].weight
    return model.to(device())


def test_a_model_and_a_gate_of_ones_own(tmp_path):
    model, x = disturb(moekit.moefy(own_model(), 4, gate=CosineRouter)), randn(5, 8)
    model(x)
    moekit.save_moefied(model, tmp_path)
    with pytest.raises(ValueError, match="gate of your own, class CosineRouter"):
        moekit.load_moefied(tmp_path, own_model())
    with pytest.raises(ValueError, match="pass it as model="):
        moekit.load_moefied(tmp_path, gate=CosineRouter)
    loaded = moekit.load_moefied(tmp_path, own_model(), gate=CosineRouter)
    assert_same(loaded, model)
    assert torch.equal(loaded(x), model(x))


def test_whoever_may_read_the_config_may_read_the_weights(tmp_path):
    moekit.save_moefied(moekit.moefy(own_model(), 4), tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_the_first_format_loads_as_an_editor_saved_it(tmp_path):
    model = disturb(moekit.moefy(own_model(), 4, 3))
    save_file({k: v.clone() for k, v in model.state_dict().items()}, tmp_path / "model.safetensors")
    config = {"num_moe_experts": 4, "moe_ffn_hidden_size": 12, "moe_router_topk": 3, "moe_router_dtype": "fp32"}
    group = {"layers": [0], "gate": "naive", "config": config | {"moe_aux_loss_coeff": 0.01}}
    text = json.dumps({"moekit": {"format_version": 1, "groups": [group]}}, indent=1)
    (tmp_path / "config.json").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert_same(moekit.load_moefied(tmp_path, own_model()), model)


EXPERTS = "model.layers.1.mlp.experts.weight2"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, _: tensors.pop(EXPERTS), f"lacks {EXPERTS}"),
        (lambda tensors, _: tensors.pop("model.norm.weight"), "model.norm.weight"),
        (lambda tensors, _: tensors.update({EXPERTS: tensors[EXPERTS][:4]}), r"is \[4, 16, 24\], but the model's is"),
        (lambda tensors, _: tensors.update({f"{EXPERTS}x": torch.ones(1)}), f"no place for the saved {EXPERTS}x"),
        (lambda _, config: config.pop("moekit"), "is not a converted model"),
        (lambda _, config: config["moekit"].update(format_version=2), "format version 2"),
        (lambda _, config: config["moekit"]["groups"][0].pop("gate"), "each with"),
        (lambda _, config: config["moekit"]["groups"][0]["config"].update(new=1), "the setting new"),
    ],
)
def test_a_damaged_folder_is_refused(damage, message, tmp_path):
    moekit.save_moefied(disturb(moekit.moefy(dense(initializer_range=0.1))), tmp_path)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    damage(tensors, config := json.loads((tmp_path / "config.json").read_text()))
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    for model in (None, given := dense()):
        with pytest.raises(ValueError, match=message):
            moekit.load_moefied(tmp_path, model)
    torch.testing.assert_close(given.state_dict(), dense().state_dict(), rtol=0, atol=0)


def _spread_over_ranks(folder, options):
    rank, group = dist.get_rank(), dist.group.WORLD
    model = dense()
    torch.manual_seed(1 + rank)
    moekit.moefy(model, 4, ep_group=group, **options)
    for each in (model, model.base_model):
        with pytest.raises(RuntimeError, match="only this rank's experts"):
            each.save_pretrained(folder)
    with pytest.raises(ValueError if rank else OSError, match="Not a directory"):
        moekit.save_moefied(model, folder / "file" / "inside")
    moekit.save_moefied(model, folder / "spread")

    loaded = moekit.load_moefied(folder / "whole", ep_group=group).to(device()).train()
    loaded(**batch(rank)).loss.backward()
    grads = gradients(loaded)
    with pytest.raises(RuntimeError, match=r"spans ranks \[0, 1\] of ep_group"):
        nn.parallel.DistributedDataParallel(loaded)(**batch())
    return grads


@pytest.mark.parametrize("options", [{"granularity": 4}, {"init": "fresh", "shared_expert_size": 4}])
def test_two_ranks_hold_save_and_train_the_model_of_one_process(options, tmp_path):
    model = dense()
    torch.manual_seed(1)
    whole = moekit.moefy(model, 4, **options)
    start = {name: each.clone() for name, each in whole.state_dict().items()}
    moekit.save_moefied(disturb(whole), tmp_path / "whole")
    (tmp_path / "file").touch()
    first, second = run_on(2, _spread_over_ranks, tmp_path, options)
    torch.testing.assert_close(moekit.load_moefied(tmp_path / "spread").state_dict(), start, check_device=False)

    for rank in range(2):
        whole.train()(**batch(rank)).loss.backward()
    join = {True: torch.cat, False: sum}
    assert_near(
        {name: join[".experts." in name]([first[name].cpu(), second[name].cpu()]) for name in first}, gradients(whole)
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved(encoding, tmp_path):
    model = moekit.moefy(dense("llama"), 4).eval()
    moekit.save_moefied(model, tmp_path)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), encoding, newline="\r\n")
    loaded = moekit.load_moefied(tmp_path).to(device())
    assert loaded.config.name_or_path == str(tmp_path)
    assert torch.equal(loaded(**batch()).logits, model(**batch()).logits)
