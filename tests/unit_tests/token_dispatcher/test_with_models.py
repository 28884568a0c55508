"""The newer models' options beside each way to dispatch, on four ranks, against one process's reference loop."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tests.crossings import crossed
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, poisoned_memory, randn
from tests.unit_tests.kernels.test_fp8 import by_definition
from tests.unit_tests.moe.habits import make_layer
from tests.unit_tests.moe.test_models import KIMI, OVERLAP, offloading
from tests.unit_tests.token_dispatcher.test_scale import watch_ids

# Each token goes to experts 0 and 1. Two ranks own those and two get replicas, so their backward passes differ.
HASHED = {"moe_num_hash_layers": 1, "hash_moe_vocab_size": 1}
REPLICAS = {"max_rank_load": 1.0}
CHUNKS = {"max_rows_per_pass": 5}
FP8 = {"dispatch_dtype": "fp8"}
TWO_LEVELS = {"ranks_per_node": 2}
WAYS = {
    "replicas": REPLICAS | offloading("fused_group_mlp"),
    "chunks": CHUNKS,
    "static": {"static_dispatch": True} | TWO_LEVELS | FP8,
    "all that can": REPLICAS | CHUNKS | TWO_LEVELS | FP8 | offloading("fused_group_mlp"),
}


def as_over_fp8(layer):
    """The narrow rows that go out to the experts are rounded, in both directions."""

    def round_rows(rows):
        return by_definition(rows.detach())

    def round_gradient(_, arguments):
        arguments[0].register_hook(round_rows)

    layer.fc1_latent_proj.register_forward_hook(lambda _, __, rows: rows - rows.detach() + round_rows(rows))
    layer.fc2_norm.register_forward_pre_hook(round_gradient)


def two_micro_batches(layer, reentrant=None):
    layer.router.set_layer_number(1)
    torch.manual_seed(dist.get_rank())
    x, dy = randn(2, 7, 16, grad=True), randn(2, 7, 16)
    rest = (None, None, None, torch.zeros(7, dtype=torch.int64, device=device()))
    if reentrant is None:
        y = torch.stack([layer(each, *rest) for each in x])
    else:
        y = torch.stack([checkpoint(layer, each, *rest, use_reentrant=reentrant) for each in x])
    y.backward(dy)
    return {"y": y, "dx": x.grad, **gradients(layer)}


def _against_one_process(options, reentrant):
    alone = make_layer(**KIMI, **HASHED, moe_grouped_gemm=False)
    if "dispatch_dtype" in options:
        as_over_fp8(alone)
    expected = two_micro_batches(alone)
    for name in expected:
        if name.startswith("experts"):
            dist.all_reduce(expected[name])
            expected[name] = expected[name].chunk(4)[dist.get_rank()]

    layer = make_layer(dist.group.WORLD, **KIMI, **HASHED, **OVERLAP, **options)
    received = watch_ids(layer)
    with poisoned_memory():
        assert_near(two_micro_batches(layer, reentrant), expected)
    return any((ids >= 0).any() for ids in received)


# Under each kind of checkpoint only with replicas, since their backward passes then differ.
@pytest.mark.parametrize(
    ("way", "reentrant"),
    [("chunks", False), ("static", True), *crossed(["replicas", "all that can"], [None, False, True])],
)
def test_latent_interleaved_experts_with_overlap_give_one_process_s_gradients(way, reentrant):
    replicates = "max_rank_load" in WAYS[way]
    assert run_on(4, _against_one_process, WAYS[way], reentrant) == [True, True, replicates, replicates]
