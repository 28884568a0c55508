"""NCCL's object collectives use the current GPU, which is the first on every rank that has not set another."""

import dataclasses
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import moekit
from moekit.distributed.agreement import on_device
from tests.ranks import run_on_cpu

CONFIG = moekit.MoEConfig(hidden_size=8, moe_ffn_hidden_size=4, num_moe_experts=4)


@contextmanager
def gpus_of_object_collectives():
    """Yields the list of the GPUs that were current in each. The world is bound to GPU `1 + rank`."""
    current, seen = [0], []

    @contextmanager
    def select(device):
        current.append(device.index)
        try:
            yield
        finally:
            current.pop()

    def noting(collective):
        return lambda *args, **kwargs: (seen.append(current[-1]), collective(*args, **kwargs))[1]

    with ExitStack() as patches:
        bound = torch.device("cuda", 1 + dist.get_rank())
        patches.enter_context(patch.object(dist.ProcessGroup, "bound_device_id", bound))
        patches.enter_context(patch.object(torch.cuda, "device", select))
        for name in ("all_gather_object", "broadcast_object_list"):
            patches.enter_context(patch.object(dist, name, noting(getattr(dist, name))))
        yield seen


def _on_the_tensors_gpu():
    with gpus_of_object_collectives() as seen:
        for device in (torch.device("cuda", 5 + dist.get_rank()), torch.device("cpu")):
            with on_device(device):
                dist.all_gather_object([None] * 2, None)
    return seen


def test_the_tensors_gpu_comes_before_the_one_that_the_world_is_bound_to():
    assert run_on_cpu(2, _on_the_tensors_gpu) == [[5, 1], [6, 2]]


def _in_a_layers_first_calls():
    group = dist.group.WORLD
    torch.manual_seed(0)
    layer = moekit.MoELayer(CONFIG, group)
    differing = moekit.MoELayer(dataclasses.replace(CONFIG, moe_router_topk=2 + dist.get_rank()), group)
    with gpus_of_object_collectives() as seen:
        layer(torch.ones(3, 8))
        assert len(seen) == 1  # for the weights
        with pytest.raises(ValueError, match="moe_router_topk is 2 on rank 0 and 3 on rank 1"):
            differing(torch.ones(3, 8))
    return set(seen)


def test_a_layer_needs_no_set_device():
    assert run_on_cpu(2, _in_a_layers_first_calls) == [{1}, {2}]
