"""Real models from huggingface.co."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import moekit
from tests.ranks import device
from tests.tensors import assert_near


@pytest.mark.filterwarnings("ignore:Experts have no dropout")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM),
        ("openai-community/gpt2", AutoModelForCausalLM),
        ("google-t5/t5-small", AutoModelForSeq2SeqLM),
    ],
)
@torch.no_grad()
def test_moefy_keeps_the_logits(name, kind):
    model = kind.from_pretrained(name, dtype=torch.float32).to(device())
    text = "translate English to German: The house by the river is wonderful."
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device())
    expected = model(ids, labels=ids).logits
    moekit.moefy(model, num_experts=3, top_k=2)
    assert_near(model(ids, labels=ids).logits, expected)
    assert all(each.tokens_per_expert.sum() == 2 * ids.numel() for each in moekit.collect_stats(model))
    assert len(moekit.collect_stats(model)) in (12, 30)
