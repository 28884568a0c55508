"""`moe_ep_invariant_combine` on transformers' models, spread by transformers or by `shard`."""

import os

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from moekit.hf import register
from moekit.sharding import shard
from tests.crossings import exhaustive
from tests.environment import needs
from tests.ranks import device, run_on
from tests.tensors import assert_near
from tests.unit_tests.hf.families import some_text, tiny_model
from tests.unit_tests.sharding.models import batch_for, build, mesh_of

pytestmark = needs("transformers>=5.27")

OPTION = "moe_ep_invariant_combine"


def load(folder, dtype, option, dispatcher=None, experts="moekit", **options):
    """On this rank alone, without a `dispatcher`."""
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    spread = dispatcher and DistributedConfig(ep_size=2, ep_implementation=dispatcher, fsdp_size=2)
    register(**{option: True}, **options)
    try:
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, experts_implementation=experts, distributed_config=spread
        )
    finally:
        register()
    return model if spread else model.to(device())


def logits_of(model, autocast=False):
    torch.manual_seed(dist.get_rank())
    with torch.autocast(device().type, torch.bfloat16, enabled=autocast):
        return model(some_text(2, 20)).logits


def _from_pretrained(folder, dtype, autocast):
    expected = logits_of(load(folder, dtype, OPTION), autocast)
    for options in ({}, {"max_rank_load": 1.0, "max_rows_per_pass": 40}):
        assert torch.equal(logits_of(load(folder, dtype, OPTION, "moekit", **options), autocast), expected)
    assert not torch.equal(logits_of(load(folder, dtype, "batch_invariant_mode", "moekit"), autocast), expected)


@pytest.mark.parametrize(
    ("family", "dtype", "autocast"),
    [
        exhaustive("qwen3_moe", torch.float32, False),
        ("gpt_oss", torch.bfloat16, False),
        exhaustive("deepseek_v3", torch.float32, True),
    ],
)
def test_a_model_has_the_logits_of_one_rank(family, dtype, autocast, tmp_path):
    tiny_model(family).save_pretrained(tmp_path, save_original_format=False)
    run_on(2, _from_pretrained, tmp_path, dtype, autocast)


def _sharded(name, conversion):
    batch = {"input_ids": batch_for(name)["input_ids"]}

    def logits(option, dtype=torch.bfloat16, **sizes):
        return shard(build(name, conversion).to(dtype), mesh_of(**sizes), **{option: True}).forward(batch).logits

    expected = logits(OPTION, dp=2)
    assert torch.equal(logits(OPTION, ep=2), expected)
    assert not torch.equal(logits("batch_invariant_mode", ep=2), expected)
    assert_near(logits(OPTION, torch.float32, ep=2), build(name, conversion).eval()(**batch).logits)


@pytest.mark.parametrize(
    ("name", "conversion"), [("Qwen3MoeForCausalLM", None), exhaustive("LlamaForCausalLM", {"top_k": 3})]
)
def test_a_sharded_model_has_the_logits_of_one_rank(name, conversion):
    run_on(2, _sharded, name, conversion)


def _sharded_after_loading(folder):
    torch.manual_seed(0)
    batch = {"input_ids": some_text(2, 20)}
    models = (shard(load(folder, torch.float32, OPTION), mesh_of(**{name: 2})) for name in ("dp", "ep"))
    assert torch.equal(*(each.forward(batch).logits for each in models))


def test_shard_keeps_the_option_that_a_model_was_loaded_with(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path, save_original_format=False)
    run_on(2, _sharded_after_loading, tmp_path)


def _refused(folder, message, *arguments):
    with pytest.raises(ValueError, match=f"{OPTION} {message}"):
        logits_of(load(folder, torch.float32, OPTION, *arguments))


@pytest.mark.parametrize(
    ("family", "message", "arguments"),
    [
        ("qwen3_moe", "needs moekit's dispatcher", ["auto"]),
        ("qwen3_moe", "needs moekit's experts", ["moekit", "eager"]),
        ("ergo", "does not support the norm", []),
    ],
)
def test_what_would_change_the_bits_is_refused(family, message, arguments, tmp_path):
    tiny_model(family).save_pretrained(tmp_path, save_original_format=False)
    run_on(2, _refused, tmp_path, message, *arguments)
