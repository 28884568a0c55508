"""Real models from huggingface.co."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import moekit
from tests.environment import need_hub
from tests.ranks import device
from tests.tensors import assert_near


@pytest.mark.filterwarnings("ignore:Experts have no dropout")
@pytest.mark.parametrize(
    ("name", "kind", "mlps"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM, 30),
        ("openai-community/gpt2", AutoModelForCausalLM, 12),
        ("google-t5/t5-small", AutoModelForSeq2SeqLM, 6 + 6),
    ],
)
@pytest.mark.slow
@pytest.mark.any_version
@torch.no_grad()
def test_moefy_keeps_the_logits(name, kind, mlps):
    need_hub(name)
    model = kind.from_pretrained(name, dtype=torch.float32).to(device())
    text = "translate English to German: The house by the river is wonderful."
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device())
    expected = model(ids, labels=ids).logits
    moekit.moefy(model, num_experts=3, top_k=2)
    assert_near(model(ids, labels=ids).logits, expected)
    assert [each.tokens_per_expert.sum() for each in moekit.collect_stats(model)] == [2 * ids.numel()] * mlps
