"""`batch_invariant_mode` on transformers' models, whose routers and shared experts are its own modules."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config
from transformers.distributed import DistributedConfig

from moekit import moefy
from moekit.hf import register
from moekit.sharding import shard
from tests.environment import needs
from tests.invariance import differing
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.hf.families import FAMILIES, HIDDEN, some_text, tiny_model, train_step
from tests.unit_tests.sharding.models import build, compare, on_mesh


@pytest.fixture(autouse=True)
def _registered():
    register(batch_invariant_mode=True)
    yield
    register()


def reloaded(model):
    twin = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), experts_implementation="moekit")
    twin.load_state_dict(model.state_dict())
    return twin.to(device())


def last_block(model):
    """As a function of tokens [T, H]."""
    *_, block = (each for each in model.modules() if hasattr(each, "experts"))

    def run(x):
        y = block(x[None])
        return [(y[0] if isinstance(y, tuple) else y).reshape(x.shape)]

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_has_the_same_bits_in_any_batch(family):
    stock = tiny_model(family).eval()
    x = randn(100, HIDDEN)
    model = reloaded(stock).eval()
    assert differing(last_block(model), x) == []
    assert differing(last_block(stock), x)
    assert_near(last_block(model)(x)[0], last_block(stock)(x)[0])


def test_a_shared_expert_beside_the_block():
    layer = reloaded(tiny_model("granitemoeshared")).model.layers[0]
    assert differing(lambda x: [layer.shared_mlp(x)], randn(100, HIDDEN)) == []


@needs("transformers>=5.27")
def test_shared_experts_that_are_one_bmm():
    assert differing(last_block(reloaded(tiny_model("inkling_text", n_shared_experts=3))), randn(100, HIDDEN)) == []


def test_where_the_decoder_layer_holds_the_experts_attention_is_left_alone():
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 24, "moe_intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"vocab_size": 40, "hidden_size_per_layer_input": 0, "num_experts": 8, "top_k_experts": 3}
    config = AutoConfig.for_model("gemma4_text", **sizes, enable_moe_block=True, attention_dropout=0.1)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="moekit").to(device())
    model.train()(some_text())
    layer = model.model.layers[0]

    def parts(x):
        _, weights, ids = layer.router(x)
        return weights, layer.experts(x, ids, weights), layer.mlp(x)

    assert differing(parts, randn(100, HIDDEN)) == []


def test_gradients_and_a_copy_after_the_option_is_gone():
    stock, text = tiny_model("qwen2_moe"), some_text()
    model = copy.deepcopy(reloaded(stock))
    register()
    assert_near(train_step(model, text, "moekit"), train_step(stock, text, "eager"))
    assert differing(last_block(model), randn(100, HIDDEN)) == []


def test_other_experts_are_refused_and_the_model_stays_as_it_was():
    model = reloaded(tiny_model("mixtral")).eval()
    with pytest.raises(ValueError, match="loaded with batch_invariant_mode, which needs experts_implementation="):
        model.set_experts_implementation("eager")
    assert differing(last_block(model), randn(100, HIDDEN)) == []


def test_refusals():
    with pytest.raises(ValueError, match="batch_invariant_mode cannot go with a router's jitter"):
        reloaded(tiny_model("mixtral", router_jitter_noise=0.1)).train()(some_text())
    with pytest.raises(ValueError, match="batch_invariant_mode cannot reach the router beside this MixtralExperts"):
        train_step(tiny_model("mixtral"), some_text(), "moekit")
    dense = AutoModelForCausalLM.from_config(GPT2Config(n_embd=HIDDEN, n_layer=1, n_head=2, vocab_size=40))
    converted = moefy(dense.to(device()), batch_invariant_mode=True)
    converted.eval()(some_text())
    with pytest.raises(ValueError, match="batch_invariant_mode cannot go with the dense MLP's dropout"):
        converted.train()(some_text())


def _spread_by_transformers(folder, message, layout):
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    spread = DistributedConfig(tp_size=dist.get_world_size(), **layout)
    register(batch_invariant_mode=True)
    try:
        model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="moekit", distributed_config=spread)
    finally:
        register()
    torch.manual_seed(0)
    x = randn(100, HIDDEN).requires_grad_()
    if message is None:
        assert differing(last_block(model), x) == []
        return
    with pytest.raises(ValueError, match=f"batch_invariant_mode {message}"):
        last_block(model)(x)


@needs("transformers>=5.27")
@pytest.mark.parametrize(
    ("ranks", "message", "layout"),
    [
        (2, None, {"ep_size": 2, "ep_implementation": "moekit"}),
        (2, "needs moekit's dispatcher", {"ep_size": 2}),
        pytest.param(4, "cannot go with tp=4, which splits DeepseekV3MoE", {}, marks=pytest.mark.slow),
    ],
)
def test_transformers_own_parallelism_keeps_the_bits_or_is_refused(ranks, message, layout, tmp_path):
    model = tiny_model("deepseek_v3", num_attention_heads=4, num_key_value_heads=4)
    model.save_pretrained(tmp_path, save_original_format=False)
    run_on(ranks, _spread_by_transformers, tmp_path, message, layout)


def _sharded(mesh, name, conversion):
    compare(mesh, name, model={"moefy": conversion}, batch_invariant_mode=True, overlap_chunks=2)
    model = build(name, conversion)
    shard(model, mesh, batch_invariant_mode=True)
    torch.manual_seed(dist.get_rank())
    with torch.no_grad():
        model.eval()
        for module in model.modules():
            getattr(module, "unshard", lambda: None)()
        batches = [(size, torch.no_grad) for size in (1, 1, 1, 30)]
        assert differing(last_block(model), randn(100, model.config.hidden_size), batches) == []


@pytest.mark.parametrize(
    ("name", "conversion"), [("Qwen3MoeForCausalLM", None), ("LlamaForCausalLM", {"shared_expert_size": 6})]
)
def test_a_sharded_model(name, conversion):
    on_mesh({"ep": 2}, _sharded, name, conversion)
