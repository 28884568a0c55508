"""Distributed checkpoints pass between stock's layer and moekit's."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state

from moekit.megatron import swap_moe
from tests.megatron_setup import Training, build_gpt, build_layer, make_config, start, stock_spec
from tests.ranks import run_on
from tests.tensors import assert_near, randn, tensor
from tests.unit_tests.megatron.test_gpt import DEEPSEEK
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


@pytest.mark.contract
@pytest.mark.parametrize("singleton", [False, True])
@pytest.mark.parametrize(("source", "target"), [("stock", "ours"), ("ours", "stock"), ("stock", "te"), ("te", "stock")])
def test_weights_load_into_another_layout(tmp_path, source, target, singleton):
    for actual, expected in run_on(2, _save_and_load, str(tmp_path), source, target, singleton):
        assert_near(actual, expected)


def _training(ours, seed, layout, distributed_optimizer=True):
    start(**layout, seed=seed)
    config = make_config(
        layout["ep"], **GATED, **DEEPSEEK | {"moe_router_load_balancing_type": "none", "moe_aux_loss_coeff": 0}
    )
    return Training(build_gpt(config, ours), distributed_optimizer)


def _later_losses(training):
    """Over all ranks, for batches that do not depend on the layout."""
    count = 4 // parallel_state.get_data_parallel_world_size()
    losses = []
    for step in range(2, 5):
        loss = tensor(training.backward(step, count)) / dist.get_world_size()
        training.optimizer.step()
        dist.all_reduce(loss)
        losses.append(loss.item())
    return losses


def _resume(folder, ours_saves, sharding, layouts):
    def state_of(training, **options):
        model, metadata = training.gpt.sharded_state_dict(), {"distrib_optim_sharding_type": sharding}
        return {"model": model, "optimizer": training.optimizer.sharded_state_dict(model, metadata=metadata, **options)}

    unbroken = _training(ours_saves, 1, layouts[0])
    for step in range(2):
        unbroken.step(step)
    dist_checkpointing.save(state_of(unbroken), folder)
    expected = _later_losses(unbroken)

    resumed = _training(not ours_saves, 2, layouts[-1])
    state = dist_checkpointing.load(state_of(resumed, is_loading=True), folder)
    resumed.gpt.load_state_dict(state["model"])
    resumed.optimizer.load_state_dict(state["optimizer"])
    assert_near(_later_losses(resumed), expected)


@pytest.mark.parametrize("ours_saves", [True, False])
@pytest.mark.parametrize(
    ("sharding", "layouts"),
    [("dp_reshardable", [{"ep": 2, "tp": 2}]), ("fully_reshardable", [{"ep": 2, "tp": 2}, {"ep": 4}])],
    ids=["same layout", "another layout"],
)
@pytest.mark.slow
def test_training_resumes_in_the_other_layer_with_optimizer_state(tmp_path, ours_saves, sharding, layouts):
    run_on(4, _resume, str(tmp_path), ours_saves, sharding, layouts)


def _resume_from_torch_files(folder, ours_saves, distributed_optimizer):
    """Megatron's `torch` format: a rank's state dictionaries, and the distributed optimizer's moments beside them."""
    path = f"{folder}/{dist.get_rank()}"
    unbroken = _training(ours_saves, 1, {"ep": 2}, distributed_optimizer)
    for step in range(2):
        unbroken.step(step)
    torch.save(
        {"model": unbroken.gpt.state_dict_for_save_checkpoint(), "optimizer": unbroken.optimizer.state_dict()}, path
    )
    if distributed_optimizer:
        unbroken.optimizer.save_parameter_state(f"{path}-moments")
    expected = _later_losses(unbroken)

    resumed, state = (
        _training(not ours_saves, 2, {"ep": 2}, distributed_optimizer),
        torch.load(path, weights_only=False),
    )
    resumed.gpt.load_state_dict(state["model"])
    resumed.optimizer.load_state_dict(state["optimizer"])
    if distributed_optimizer:
        resumed.optimizer.load_parameter_state(f"{path}-moments")
    assert_near(_later_losses(resumed), expected)


@pytest.mark.contract
@pytest.mark.parametrize("ours_saves", [True, False])
@pytest.mark.parametrize("distributed_optimizer", [True, False])
def test_training_resumes_from_the_torch_format(tmp_path, ours_saves, distributed_optimizer):
    run_on(2, _resume_from_torch_files, str(tmp_path), ours_saves, distributed_optimizer)
