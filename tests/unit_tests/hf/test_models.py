"""Whole models with `experts_implementation="moekit"`, against the same with transformers' eager experts."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from moekit.hf import register
from tests.ranks import device
from tests.tensors import assert_near
from tests.unit_tests.hf.families import FAMILIES, some_text, tiny_model, train_step

each_kind = pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "ergo"])


@pytest.fixture(autouse=True)
def _registered():
    register()


def count_fused_ops(output):
    waiting, seen = [output.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sum(node.name() == "_FusedExpertsBackward" for node in seen)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family):
    model, text = tiny_model(family), some_text()
    expected, actual = (train_step(model, text, each) for each in ("eager", "moekit"))
    assert count_fused_ops(actual["logits"]) > 0 == count_fused_ops(expected["logits"])
    assert_near(actual, expected)


@each_kind
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    model, text = tiny_model(family), some_text()
    expected = train_step(model, text, "eager")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(train_step(model, text, "moekit"), expected)


@each_kind
def test_generate_after_from_pretrained(family, tmp_path):
    eager, prompt = tiny_model(family).eval(), some_text(1)
    eager.save_pretrained(tmp_path)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moekit").to(device())
    assert count_fused_ops(ours(prompt).logits)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_near(*(torch.stack(model.generate(prompt, **options).logits) for model in (ours, eager)))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_on_the_experts_trains(family):
    from peft import LoraConfig, get_peft_model

    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model, text = get_peft_model(tiny_model(family), config), some_text()
    expected, actual = (train_step(model, text, each) for each in ("eager", "moekit"))
    assert count_fused_ops(actual["logits"]) == 2
    assert sum("lora_" in name for name in actual) == len(actual) - 1 == 8
    assert_near(actual, expected)

    optimizer, before = torch.optim.Adam(model.parameters(), lr=0.02), model(text, labels=text).loss
    for _ in range(10):
        train_step(model, text)
        optimizer.step()
    assert model(text, labels=text).loss < 0.8 * before
