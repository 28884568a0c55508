"""`batch_invariant_mode` on transformers' models, whose routers and shared experts are its own modules."""

import copy

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from moekit.hf import register
from moekit.sharding import shard
from tests.invariance import differing
from tests.ranks import device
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


def test_gradients_and_a_copy_after_the_option_is_gone():
    stock, text = tiny_model("qwen2_moe"), some_text()
    model = copy.deepcopy(reloaded(stock))
    register()
    assert_near(train_step(model, text, "moekit"), train_step(stock, text, "eager"))
    assert differing(last_block(model), randn(100, HIDDEN)) == []


def test_refusals():
    with pytest.raises(ValueError, match="batch_invariant_mode cannot go with a router's jitter"):
        reloaded(tiny_model("mixtral", router_jitter_noise=0.1)).train()(some_text())
    with pytest.raises(ValueError, match="batch_invariant_mode cannot reach the router beside this MixtralExperts"):
        train_step(tiny_model("mixtral"), some_text(), "moekit")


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
