"""Recording, replay and statistics of a sharded model, against one process."""

import copy

import pytest
import torch

import moekit
from tests.crossings import exhaustive
from tests.tensors import assert_near, randn
from tests.unit_tests.sharding.models import assert_same_gradients, batch_for, build, on_mesh, one_process
from tests.unit_tests.sharding.test_dense import recompute

NO_BALANCE = {"output_router_logits": False}  # which depends on the micro-batches
MODELS = {
    "Qwen3MoeForCausalLM": NO_BALANCE | {"mlp_only_layers": [2]},  # so that the second stage is dense
    "MixtralForCausalLM": NO_BALANCE,
    "LlamaForCausalLM": {"moefy": {"moe_aux_loss_coeff": 0.0}},
}


def _replay(mesh, name, options):
    reference = build(name, **MODELS[name])
    recompute(reference)
    batch = batch_for(name)
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh, **options)
    ranks = mesh["ep"].size()
    rank = mesh["ep"].get_local_rank()

    def mine(ids):
        """[2, T, k], for two micro-batches."""
        return ids.view(2, ranks, -1, ids.shape[-1])[:, rank]

    with moekit.record_routing(reference) as free:
        one_process(reference, batch)
    sharded.forward_backward(batch, 2)
    stats = moekit.collect_stats(sharded.model)
    for each in stats:
        ids = mine(free[each.name])
        assert_near(each.tokens_per_expert, ids[ids >= 0].bincount(minlength=len(each.tokens_per_expert)))
    with moekit.record_routing(sharded.model) as recording:
        sharded.forward_backward(batch, 2)
    assert_near(recording, {each.name: mine(free[each.name]) for each in stats})

    routes = {layer: randn(len(ids), 4).topk(ids.shape[1]).indices for layer, ids in free.items()}
    for given in (routes, {layer: mine(routes[layer]) for layer in recording}):
        reference.zero_grad()
        sharded.model.zero_grad()
        with moekit.replay_routing(reference, routes):
            expected = one_process(reference, batch)
        with moekit.replay_routing(sharded.model, given):
            assert_near(sharded.forward_backward(batch, 2), expected)
        assert_same_gradients(sharded, reference)
    with moekit.replay_routing(sharded.model, routes), moekit.replay_routing(reference, routes), torch.no_grad():
        assert_near(sharded.forward(batch).logits, reference.eval()(**batch).logits)
    return list(recording)


@pytest.mark.parametrize(
    ("name", "sizes", "options", "num_layers"),
    [
        ("Qwen3MoeForCausalLM", {"pp": 2, "ep": 2}, {}, [2, 2, 0, 0]),
        exhaustive("MixtralForCausalLM", {"tp": 2, "ep": 2}, {"sequence_parallel": True}, [3] * 4),
        exhaustive("LlamaForCausalLM", {"pp": 2, "ep": 2}, {}, [2, 2, 1, 1]),
    ],
)
def test_micro_batches_take_their_own_rows(name, sizes, options, num_layers):
    assert list(map(len, on_mesh(sizes, _replay, name, options))) == num_layers
