"""PEFT's `target_parameters` under `shard`, against PEFT's own forward and backward in one process."""

import copy
from functools import partial

import pytest
import torch

import moekit
from tests.environment import needs
from tests.tensors import assert_near
from tests.unit_tests.sharding.models import (
    assert_matches,
    assert_same_gradients,
    batch_for,
    build,
    on_mesh,
    one_process,
)

pytestmark = needs("peft")

STOCK = ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]
CONVERTED = ["experts.weight1", "experts.weight2", "router.weight"]


def adapt(targets, model, checkpointing=False, **options):
    from peft import LoraConfig, get_peft_model

    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    options = {"target_modules": [], "target_parameters": targets} | options
    return get_peft_model(model, LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options))


slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("sizes", "name", "model", "options"),
    [
        ({"ep": 2}, "Mixtral", {}, {"batches": ({}, {"seed": 2})}),
        slow({"dp": 2, "ep": 2}, "Qwen3Moe", {}, {"max_rows_per_pass": 16}),
        slow({"ep": 2, "tp": 2}, "Mixtral", {}, {"sequence_parallel": True, "max_rank_load": 1.0}),
        slow({"tp": 2, "dp": 2}, "Mixtral", {"num_local_experts": 3}, {}),  # each `tp` rank has all experts
        slow(
            {"pp": 2, "ep": 2}, "Mixtral", {}, {"microbatches": 2, "prepare": partial(adapt, STOCK, checkpointing=True)}
        ),
        slow({"dp": 2, "ep": 2}, "Llama", {"moefy": {}, "mlp_bias": False}, {"prepare": partial(adapt, CONVERTED)}),
    ],
)
def test_loss_and_gradients_are_those_of_one_process(sizes, name, model, options):
    assert_matches(sizes, f"{name}ForCausalLM", model=model, **{"prepare": partial(adapt, STOCK)} | options)


def _in_bf16(mesh):
    reference = adapt(STOCK[:2], build("MixtralForCausalLM", num_experts_per_tok=4).bfloat16()).get_base_model()
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh)
    assert {each.dtype for each in sharded.parameters() if each.requires_grad} == {torch.float32}
    batch = batch_for("ForCausalLM")
    assert_near(sharded.forward_backward(batch), one_process(reference, batch), torch.bfloat16)
    assert_same_gradients(sharded, reference, torch.bfloat16)


def test_fp32_adapters_on_bf16_experts():
    """As PEFT makes them. Every token goes to every expert, so that rounding changes no route."""
    on_mesh({"ep": 2}, _in_bf16)


def _trained_and_exported(mesh, folder):
    from peft import PeftModel

    base = build("MixtralForCausalLM")
    reference = adapt(STOCK[:2], copy.deepcopy(base), target_modules=["q_proj"]).get_base_model()
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh)
    batch = batch_for("ForCausalLM")
    sharded.forward_backward(batch)
    one_process(reference, batch)
    for each in (sharded, reference):
        torch.optim.SGD(each.parameters(), lr=0.5).step()
    sharded.save(f"{folder}-checkpoint")
    sharded = moekit.sharding.shard(
        adapt(STOCK[:2], copy.deepcopy(base), target_modules=["q_proj"]).get_base_model(), mesh
    )
    sharded.load(f"{folder}-checkpoint")
    sharded.save_pretrained(folder)
    expected = reference.eval()(**batch).logits
    assert_near(sharded.forward(batch).logits, expected)
    assert_near(PeftModel.from_pretrained(base, folder)(**batch).logits, expected)

    dict(sharded.named_parameters())["model.norm.weight"].requires_grad_()
    with pytest.raises(ValueError, match=r"model\.norm\.weight trains, and the adapter would lack it"):
        sharded.save_pretrained(folder)
    kept = adapt(None, build("MixtralForCausalLM"), target_modules=["q_proj"], modules_to_save=["experts"])
    with pytest.raises(ValueError, match="ModulesToSaveWrapper on a part that shard has to change"):
        moekit.sharding.shard(kept.get_base_model(), mesh)
    converted = adapt(CONVERTED, build("LlamaForCausalLM", moefy={}))
    with pytest.raises(ValueError, match="max_rows_per_pass cannot go with PEFT's target_parameters"):
        moekit.sharding.shard(converted.get_base_model(), mesh, max_rows_per_pass=16)


def test_save_pretrained_writes_an_adapter_that_peft_loads(tmp_path):
    on_mesh({"ep": 2}, _trained_and_exported, str(tmp_path / "adapter"))
