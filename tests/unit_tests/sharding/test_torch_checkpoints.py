"""torch's own checkpoint of a transformers model is whole, whichever way its experts were spread."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

import moekit
from tests.environment import needs
from tests.ranks import device, run_on
from tests.tensors import assert_near
from tests.unit_tests.sharding.models import build, mesh_of


def _converted(group=None):
    model = build("LlamaModel")
    torch.manual_seed(0)
    return moekit.moefy(model, 4, init="fresh", ep_group=group)


def _by_moefy(folder):
    return _converted(dist.group.WORLD), _converted()


def _by_shard(folder):
    return moekit.sharding.shard(_converted(), mesh_of(ep=2)).model, _converted()


def _by_transformers(folder):
    whole = build("MixtralModel")
    whole.save_pretrained(folder / "model", save_original_format=False)
    dist.barrier()
    moekit.hf.register()
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    config = transformers.distributed.DistributedConfig(fsdp_size=2, ep_size=2, ep_implementation="moekit")
    return transformers.AutoModel.from_pretrained(folder / "model", distributed_config=config).to(device()), whole


def _state_after_a_step(model):
    """Each gradient is the parameter itself, so every expert has moments of its own."""
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    weights, packed = get_state_dict(model, optimizer)
    return weights | {f"{name}.exp_avg": each["exp_avg"] for name, each in packed["state"].items()}


def _round_trip(spread, folder):
    model, whole = spread(folder)
    dcp.save(_state_after_a_step(model), checkpoint_id=folder / "checkpoint")
    expected = _state_after_a_step(whole)
    loaded = {name: torch.zeros_like(each) for name, each in expected.items()}
    dcp.load(loaded, checkpoint_id=folder / "checkpoint")
    assert_near(loaded, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spread", [_by_moefy, _by_shard, pytest.param(_by_transformers, marks=needs("transformers>=5.27"))]
)
def test_one_process_loads_all_experts_and_their_moments(spread, tmp_path):
    run_on(2, _round_trip, spread, tmp_path)
