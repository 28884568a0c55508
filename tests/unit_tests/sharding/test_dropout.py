"""Masks differ between shards and agree between replicas, however the ranks were seeded."""

from itertools import combinations

import pytest
import torch
from torch.overrides import TorchFunctionMode

import moekit
from tests.tensors import assert_near
from tests.unit_tests.sharding.models import batch_for, build, on_mesh

DROPPING = {"hidden_dropout": 0.5, "attention_dropout": 0.5, "n_layer": 2}


class Masks(TorchFunctionMode):
    """Records what each dropout drops: in a BLOOM layer the attention's, and then those after attention and MLP."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.dropout:
            return function(*args, **kwargs or {})
        mask = function(torch.ones_like(args[0]), *args[1:], **kwargs or {})
        self.seen.append(mask.cpu().bool().numpy().tobytes())
        return args[0] * mask


def _masks(mesh, **options):
    sharded = moekit.sharding.shard(build("BloomForCausalLM", seed=mesh.get_rank(), **DROPPING), mesh, **options)
    state = torch.get_rng_state()
    with Masks() as masks:
        for _ in range(2):
            sharded.forward_backward(batch_for("ForCausalLM", length=8), 2)
    assert torch.equal(torch.get_rng_state(), state)
    return masks.seen


@pytest.mark.parametrize("other", ["dp", "pp"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_which_masks_agree(sequence_parallel, other):
    by_rank = on_mesh({other: 2, "tp": 2}, _masks, sequence_parallel=sequence_parallel)
    masks = {(rank, call): mask for rank, seen in enumerate(by_rank) for call, mask in enumerate(seen)}
    assert len(masks) == 4 * 3 * 4 * (2 if other == "dp" else 1)
    for (rank, call), (peer, its_call) in combinations(masks, 2):
        are_replicas = rank // 2 == peer // 2 and call == its_call and call % 3 > 0 and not sequence_parallel
        assert (masks[rank, call] == masks[peer, its_call]) == are_replicas


def _gradients(mesh, recompute, **options):
    model = build("BloomForCausalLM", {"layers": [1], "gate": "noisy"}, **DROPPING)
    if recompute:
        model.gradient_checkpointing_enable()
    sharded = moekit.sharding.shard(model, mesh, **options)
    sharded.forward_backward(batch_for("ForCausalLM"), 2)
    return {name: parameter.grad.full_tensor() for name, parameter in sharded.named_parameters()}


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_recompute_draws_the_same_masks_and_replicas_get_one_gradient(sequence_parallel):
    plain, again = (
        on_mesh({"pp": 2, "tp": 2}, _gradients, each, sequence_parallel=sequence_parallel) for each in (False, True)
    )
    for rank in range(4):
        assert_near(again[rank], plain[rank])
        torch.testing.assert_close(plain[rank], plain[rank ^ 1], rtol=0, atol=0)
