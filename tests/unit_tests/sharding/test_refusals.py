"""Bad arguments get an error on every rank, and leave the model as it was."""

import copy
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

import moekit
from moekit.sharding import Split
from moekit.sharding.plan import layer_stages
from moekit.sharding.policies import POLICIES
from tests.ranks import device
from tests.tensors import assert_near
from tests.unit_tests.sharding.models import assert_same_gradients, batch_for, build, compare, on_mesh, one_process

BLOOM = POLICIES["bloom"]
BAD_MODELS = [
    ("There is no policy for MistralModel (model_type 'mistral')", {"dp": 2}, "MistralModel", {}, {}),
    ("only over dp and ep", {"tp": 2}, "MistralModel", {"moefy": {}}, {}),
    ("tp=2 must divide the number of heads, but n_head=1", {"tp": 2}, "BloomModel", {"n_head": 1}, {}),
    ("but num_key_value_heads=1", {"tp": 2}, "LlamaModel", {"num_key_value_heads": 1}, {}),
    ("has 4 layers in 2 stages, but the model has 3", {"pp": 2}, "BloomModel", {}, {"stage_layers": [2, 2]}),
    ("has 3 layers in 3 stages", {"pp": 2}, "BloomModel", {}, {"stage_layers": [1, 1, 1]}),
    ("must be a list of positive integers", {"pp": 2}, "BloomModel", {}, {"stage_layers": [3, 0]}),
    ("pp=2 is more than the model's 1 layers", {"pp": 2}, "BloomModel", {"n_layer": 1}, {}),
    ("ep=2 needs experts", {"ep": 2}, "BloomModel", {}, {}),
    ("ep=2 must divide the number of experts, which is 3", {"ep": 2}, "MixtralModel", {"num_local_experts": 3}, {}),
    ("needs slow_but_exact=False", {"tp": 2}, "BloomModel", {"slow_but_exact": True}, {}),
    ("must be named from ('pp', 'dp', 'ep', 'tp'), but are ('cp',)", {"cp": 2}, "BloomModel", {}, {}),
    ('needs a "tp" dimension', {"dp": 2}, "BloomModel", {}, {"sequence_parallel": True}),
    ("needs sequence_parallel=True and compile=True", {"tp": 2}, "BloomModel", {}, {"overlap": True}),
]
BAD_POLICIES = {
    "rule for wte matches nothing in BloomModel": replace(BLOOM, embedding="wte"),
    "rule for attn matches nothing in the model's layers": replace(BLOOM, splits={"attn": Split(columns=(), rows=())}),
    "rule for fc matches nothing in BloomMLP": replace(BLOOM, splits={"mlp": Split(columns=("fc",), rows=())}),
    "rule for n matches nothing in BloomMLP": replace(BLOOM, splits={"mlp": Split(columns=(), rows=(), divide=("n",))}),
    "rule for mlp.experts matches nothing": replace(BLOOM, moe=POLICIES["mixtral"].moe),
    "only a plain Linear": replace(BLOOM, splits={"mlp": Split(columns=("gelu_impl",), rows=())}),
    "gives transformer.word_embeddings_layernorm.weight no stage": replace(BLOOM, first=()),
}


def assert_refused(message, model, mesh, **options):
    def snapshot():
        return [(module, dict(vars(module)), dict(module._parameters)) for module in model.modules()]

    before = snapshot()
    with pytest.raises(ValueError, match=re.escape(message)):
        moekit.sharding.shard(model, mesh, **options)
    assert snapshot() == before


def _bad_model(mesh, message, name, fields, options):
    assert_refused(message, build(name, **fields), mesh, **options)


@pytest.mark.parametrize(("message", "sizes", "name", "fields", "options"), BAD_MODELS, ids=[e[0] for e in BAD_MODELS])
def test_models_and_meshes(message, sizes, name, fields, options):
    on_mesh(sizes, _bad_model, message, name, fields, options)


def _bad_policies(mesh):
    try:
        for message, policy in BAD_POLICIES.items():
            moekit.sharding.register_policy("bloom", policy)
            assert_refused(message, build("BloomForCausalLM"), mesh)
    finally:
        moekit.sharding.register_policy("bloom", BLOOM)


def test_policies():
    on_mesh({"tp": 2}, _bad_policies)


def _bad_states(mesh):
    model = build("BloomModel")
    assert_refused("must hold all ranks in order", model, DeviceMesh(device().type, [1, 0], mesh_dim_names=("dp",)))
    moekit.sharding.shard(model, mesh)
    assert_refused("is sharded already", model, mesh)
    assert_refused("without ep_group", build("BloomModel", {"ep_group": mesh.get_group()}), mesh)
    model = build("BloomModel")
    model.h[2].input_layernorm.weight = model.h[0].input_layernorm.weight
    assert_refused("h.2.input_layernorm.weight is tied to h.0.input_layernorm.weight", model, mesh)


def test_what_is_sharded_or_tied_already():
    on_mesh({"dp": 2}, _bad_states)


def _lora(mesh):
    import peft

    wrapped = peft.get_peft_model(build("LlamaForCausalLM"), peft.LoraConfig(r=2, init_lora_weights=False))
    assert_refused("Pass the PEFT model's get_base_model()", wrapped, mesh)
    reference, batch = wrapped.get_base_model(), batch_for("ForCausalLM")
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh)
    assert_near(sharded.forward_backward(batch, 2), one_process(reference, batch))
    assert_same_gradients(sharded, reference)


def test_lora_goes_without_its_wrapper():
    on_mesh({"pp": 2}, _lora)


def _bad_batches(mesh):
    sharded, good = moekit.sharding.shard(build("BloomForCausalLM"), mesh), batch_for("ForCausalLM")
    for message, batch, *arguments in [
        ("The ranks passed different batches", batch_for("ForCausalLM", seed=mesh.get_rank())),
        ("8 rows must divide by num_microbatches · dp · ep = 3 · 1", good, 3),
        ("num_microbatches must be a positive integer", good, 0),
        ("has no labels", good | {"labels": None}),
        ("input_ids holds 101, but the vocabulary has the ids 0 to 100", good | {"input_ids": torch.full((8, 7), 101)}),
        ("labels holds -1,", good | {"labels": torch.full((8, 7), -1)}),
        ("labels is [2, 7], but the batch has 8 rows", good | {"labels": good["labels"][:2]}),
        ("labels is a list", good | {"labels": good["labels"].tolist()}),
        ("takes no output_hidden_states", good | {"output_hidden_states": True}),
        ("no tensor with any rows", {}),
        ("not a Tensor", good["input_ids"]),
        ("loss_fn must return a tensor of one element", good, 1, lambda output, rows: output.logits),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            sharded.forward_backward(batch, *arguments)
    assert all(parameter.grad is None for parameter in sharded.parameters())
    assert sharded.forward_backward(good).isfinite()


def test_batches():
    on_mesh({"tp": 2}, _bad_batches)


def test_even_stages():
    assert layer_stages(7, 3, None) == [0, 0, 0, 1, 1, 2, 2]


def _documented_policy(mesh, code):
    exec(code, {})
    try:
        compare(mesh, "MistralForCausalLM", sequence_parallel=True)
    finally:
        del POLICIES["mistral"]


def test_the_policy_in_the_docs():
    page = (Path(__file__).parents[3] / "docs/sharding.md").read_text()
    code = next(each for each in re.findall(r"```python\n(.*?)```", page, re.S) if "register_policy" in each)
    on_mesh({"tp": 2}, _documented_policy, code)
