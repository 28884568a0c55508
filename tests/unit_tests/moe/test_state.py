"""Wrappers, checkpoints and copies around a layer whose experts are spread over ranks."""

import copy
from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_module

import moekit
from tests.ranks import device, run_on
from tests.tensors import assert_near
from tests.unit_tests.moe.habits import BIASED, make_layer, step, tokens

SHARED = BIASED | {"moe_shared_expert_intermediate_size": 4, "moe_shared_expert_gate": True}


def world_mesh():
    return DeviceMesh.from_group(dist.group.WORLD, device().type)


@cache
def dp_and_ep():
    return init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "ep"))


def _over_a_mesh():
    for wrap in (
        lambda layer: fully_shard(layer, mesh=world_mesh()),
        lambda layer: fully_shard(torch.nn.Sequential(layer), mesh=world_mesh()),
        lambda layer: fully_shard(layer.experts, mesh=world_mesh()),
        lambda layer: fully_shard(copy.deepcopy(layer), mesh=world_mesh()),
        lambda layer: distribute_module(layer, world_mesh()),
    ):
        with pytest.raises(RuntimeError, match=r"spans ranks \[0, 1\] of ep_group"):
            wrap(make_layer(dist.group.WORLD))
    plain, layer = (make_layer(dist.group.WORLD) for _ in range(2))
    fully_shard(layer, mesh=world_mesh(), ignored_params=set(layer.experts.parameters()))
    assert_near(layer(tokens()), plain(tokens()))


def test_a_mesh_over_different_experts_is_refused_as_it_wraps():
    run_on(2, _over_a_mesh)


def _train_from_equal_experts(averages):
    layer = make_layer(dist.group.WORLD)
    for parameter in layer.experts.parameters():
        dist.broadcast(parameter.data, 0)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    for _ in range(9):
        optimizer.zero_grad()
        step(layer)
        for name, parameter in layer.named_parameters():
            if averages or not name.startswith("experts"):
                dist.all_reduce(parameter.grad)
        optimizer.step()


def _averaged_by_hand():
    _train_from_equal_experts(averages=False)
    with pytest.raises(RuntimeError, match="same updates for different experts"):
        _train_from_equal_experts(averages=True)


def test_any_other_way_to_treat_experts_as_copies_is_caught_within_a_few_steps():
    run_on(2, _averaged_by_hand)


def _disagreements():
    with pytest.raises(ValueError, match=r"start with different weights in layer\.router"):
        make_layer(dist.group.WORLD, seed=dist.get_rank())(tokens())
    for name, value in (
        ("moe_router_pre_softmax", True),
        ("moe_router_topk_scaling_factor", 2.0),
        ("moe_router_load_balancing_type", "global_aux_loss"),
    ):
        layer = make_layer(dist.group.WORLD)
        step(layer)
        if dist.get_rank():
            setattr(layer.config, name, value)
        with pytest.raises(ValueError, match=f"disagree: {name} is .* on rank 0 and {value!r} on rank 1"):
            layer(tokens())
        setattr(layer.config, name, value)
        step(layer)
    with pytest.raises(ValueError, match=r"layer\.training is True on rank 0 and False on rank 1"):
        layer.train(dist.get_rank() == 0)(tokens())


def test_ranks_that_start_or_become_different_all_raise():
    run_on(2, _disagreements)


def _save_and_load(folder):
    mesh = dp_and_ep()

    def build(layout, seed):
        group = {"ep 4": dist.group.WORLD, "ep 1": None}.get(layout, mesh.get_group("ep"))
        model = torch.nn.Sequential(make_layer(group, seed, **SHARED))
        return fully_shard(model, mesh=mesh["dp"]) if layout == "fsdp" else model

    for source in ("ep 2", "fsdp"):
        saved = build(source, 0)
        saved[0].router.expert_bias += torch.linspace(-1, 1, 4, device=device())
        dcp.save(moekit.distributed_state_dict(saved), checkpoint_id=f"{folder}/{source}")
        for target in ("ep 4", "ep 1", "fsdp"):
            loaded = build(target, 1)
            dcp.load(moekit.distributed_state_dict(loaded), checkpoint_id=f"{folder}/{source}")
            with torch.no_grad():
                assert_near(loaded(tokens()), saved(tokens()), what=f"{source} to {target}")


def test_distributed_state_dict_stores_every_expert_and_changes_the_layout(tmp_path):
    run_on(4, _save_and_load, str(tmp_path))


def _from_meta():
    with torch.device("meta"):
        layer = make_layer(**SHARED)
    fully_shard(layer, mesh=world_mesh())
    layer.to_empty(device=device())
    torch.manual_seed(0)
    layer.reset_parameters()
    plain = make_layer(**SHARED)
    assert_near({name: each.full_tensor() for name, each in layer.named_parameters()}, dict(plain.named_parameters()))
    assert_near(step(layer)["dx"], step(plain)["dx"])


def test_meta_device_fully_shard_to_empty_and_reset_give_the_seeds_weights():
    run_on(2, _from_meta)


def test_the_expert_bias_moves_after_an_assigning_load_of_16_bit_state():
    layer = make_layer(**BIASED)
    layer.router.expert_bias += 1  # where bf16 would round a step of 0.001 away
    layer.load_state_dict({name: each.bfloat16() for name, each in layer.state_dict().items()}, assign=True)
    assert layer.router.expert_bias.dtype == torch.float32
    layer(tokens(dtype=torch.bfloat16))
    moekit.update_expert_bias(layer)
    assert float((layer.router.expert_bias - 1).abs().max()) == pytest.approx(0.001, rel=1e-3)


def test_a_wrapper_in_the_routers_place_is_called():
    class Negating(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x, *args, **kwargs):
            return self.inner(-x, *args, **kwargs)

    layer, plain = (make_layer(**SHARED) for _ in range(2))
    layer.router = Negating(layer.router)
    plain.router.weight.data.neg_()
    assert_near(layer(tokens()), plain(tokens()))
