"""The controls, where `install` has kept a spec's own router, as it does ms-swift's."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer.moe.router import TopKRouter
from torch.utils.checkpoint import checkpoint

import moekit
from moekit.megatron import install
from tests.megatron_setup import build_layer, make_config, start
from tests.ranks import device, run_on
from tests.tensors import randn
from tests.unit_tests.megatron.test_specs import spec_with


class OwnRouter(TopKRouter):
    pass


def _stats(dispatcher):
    start(2)
    config = make_config(2, add_bias_linear=False, moe_router_topk=2)
    with install(dispatcher=dispatcher):
        layer = build_layer(spec_with(router=OwnRouter), config)
    torch.manual_seed(dist.get_rank())
    x = randn(9, 1, 16).requires_grad_()
    padding = torch.arange(9, device=device())[None] >= 7
    checkpoint(lambda x: layer(x, padding_mask=padding)[0], x, use_reentrant=True).sum().backward()

    expected = (x[:7, 0] @ layer.router.weight.T).topk(2).indices.flatten().bincount(minlength=8)
    dist.all_reduce(expected)
    (stats,) = moekit.collect_stats(layer, dist.group.WORLD)
    assert (stats.tokens_per_expert.tolist(), stats.dropped, stats.aux_loss) == (expected.tolist(), 0, None)
    assert bool(stats.bytes_sent) == (dispatcher == "moekit")
    assert not moekit.collect_stats(layer)[0].tokens_per_expert.any()
    for control in (moekit.update_expert_bias, lambda model: moekit.record_routing(model).__enter__()):
        with pytest.raises(ValueError, match=r"needs moekit's router.*kept its spec's own, .*OwnRouter"):
            control(layer)


@pytest.mark.parametrize("dispatcher", ["moekit", "stock"])
def test_its_routes_are_counted_once_and_without_padding_and_other_controls_name_it(dispatcher):
    run_on(2, _stats, dispatcher)
