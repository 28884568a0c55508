"""torch's zero-bubble schedule, which runs backward once for the inputs and again for each group of weights."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

from tests.ranks import device, run_on
from tests.replicas import watching_replicas
from tests.tensors import assert_near, gradients, randn
from tests.unit_tests.token_dispatcher.test_all_to_all import CONFIG, make_layer

WAYS = [
    {},
    {"moe_shared_expert_intermediate_size": 4, "moe_shared_expert_overlap": True, "moe_latent_size": 4},
    {"moe_grouped_gemm": False},
    {"moe_token_dispatcher_type": "allgather"},
    {"max_rows_per_pass": 3},
    {"max_rows_per_pass": 3, "moe_grouped_gemm": False},
    {"overlap_chunks": 3},
    {"max_rank_load": 1.0},
    {"overlap_chunks": 2, "max_rank_load": 1.0},
    {"max_rows_per_pass": 3, "max_rank_load": 1.0},
    {"dispatch_dtype": "fp8"},
    {"moe_ep_invariant_combine": True},
]
STAGES = 4  # two on each of two ranks
MICROBATCHES = 2


def _loss(y, target):
    return (y * target).sum()


def _zero_bubble(way):
    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("pp", "ep"))
    layer = make_layer(dataclasses.replace(CONFIG, moe_z_loss_coeff=0.1, **way), mesh.get_group("ep"))
    whole = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), copy.deepcopy(layer)) for _ in range(STAGES))).to(device())
    own = range(mesh.get_local_rank("pp"), STAGES, 2)
    parts = {index: copy.deepcopy(whole[index]) for index in own}
    torch.manual_seed(mesh.get_local_rank("ep"))
    x, target = randn(2, 9 * MICROBATCHES, 6)
    with watching_replicas() as replicated:
        for rows, aims in zip(x.chunk(MICROBATCHES), target.chunk(MICROBATCHES), strict=True):
            _loss(whole(rows), aims).backward()
    assert replicated.called == ("max_rank_load" in way)

    between = torch.empty(9, 6, device="meta", requires_grad=True)
    stages = [
        PipelineStage(
            part, index, STAGES, device(), between if index else between.detach(), between, group=mesh.get_group("pp")
        )
        for index, part in parts.items()
    ]
    schedule = ScheduleInterleavedZeroBubble(stages, MICROBATCHES, _loss, scale_grads=False)
    schedule.step(x) if 0 in own else schedule.step(target=target)
    for index, part in parts.items():
        assert_near(gradients(part), gradients(whole[index]))


class _Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)


def _torch_frees_python_nodes():
    """torch 2.11 does so once their outputs are gone, and so cannot split the backward of any such node."""
    node = _Twice.apply(torch.ones(1, requires_grad=True)).grad_fn
    try:
        return not node.next_functions
    except RuntimeError:
        return True


@pytest.mark.skipif(_torch_frees_python_nodes(), reason="this torch cannot split an autograd.Function's backward")
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_zero_bubble_schedule_gives_the_gradients_of_a_whole_backward(way):
    run_on(4, _zero_bubble, way)
