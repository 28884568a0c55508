"""Distributed checkpoints pass between stock's layer and moekit's."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing

from moekit.megatron import swap_moe
from tests.megatron_setup import Training, build_gpt, build_layer, make_config, start, stock_spec
from tests.ranks import run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.test_specs import te_grouped_spec

GATED = {"gated_linear_unit": True, "activation_func": F.silu}


def _save_and_load(folder, source, target, singleton):
    """Saves at EP=2 and loads at EP=1, and returns both layers' outputs."""

    def build(kind, ep, seed):
        start(ep, seed=seed)
        config = make_config(ep, **GATED)
        spec = (
            stock_spec(config)
            if kind == "stock"
            else swap_moe(te_grouped_spec() if kind == "te" else stock_spec(config))
        )
        layer = build_layer(spec, config)
        return layer, layer.sharded_state_dict("mlp.", metadata={"singleton_local_shards": singleton})

    saved, state = build(source, 2, seed=1)
    torch.manual_seed(dist.get_rank())
    for parameter in saved.experts.parameters():
        parameter.data.copy_(randn(*parameter.shape))
    x = randn(40, 2, 16)
    expected = saved(x)[0]
    dist_checkpointing.save(state, folder)

    loaded, state = build(target, 1, seed=2)
    weights = dist_checkpointing.load(state, folder, strict="raise_all")
    loaded.load_state_dict({key.removeprefix("mlp."): each for key, each in weights.items() if key.startswith("mlp.")})
    return loaded(x)[0].detach().cpu(), expected.detach().cpu()


@pytest.mark.parametrize("singleton", [False, True])
@pytest.mark.parametrize(("source", "target"), [("stock", "ours"), ("ours", "stock"), ("stock", "te"), ("te", "stock")])
def test_weights_load_into_another_layout(tmp_path, source, target, singleton):
    for actual, expected in run_on(2, _save_and_load, str(tmp_path), source, target, singleton):
        assert_near(actual, expected)


def _resume(folder, ours_saves):
    def build(ours, seed):
        start(2, seed=seed)
        return Training(build_gpt(make_config(2, moe_aux_loss_coeff=0.1, **GATED), ours), distributed_optimizer=True)

    def state_of(training, **options):
        model = training.gpt.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
        return {"model": model, "optimizer": training.optimizer.sharded_state_dict(model, metadata=metadata, **options)}

    unbroken = build(ours_saves, seed=1)
    for step in range(2):
        unbroken.step(step)
    dist_checkpointing.save(state_of(unbroken), folder)
    expected = [unbroken.step(step)["loss"] for step in range(2, 5)]

    resumed = build(not ours_saves, seed=2)
    state = dist_checkpointing.load(state_of(resumed, is_loading=True), folder)
    resumed.gpt.load_state_dict(state["model"])
    resumed.optimizer.load_state_dict(state["optimizer"])
    return [resumed.step(step)["loss"] for step in range(2, 5)], expected


@pytest.mark.parametrize("ours_saves", [True, False])
def test_training_resumes_in_the_other_layer_with_optimizer_state(tmp_path, ours_saves):
    for actual, expected in run_on(2, _resume, str(tmp_path), ours_saves):
        assert_near(actual, expected)
