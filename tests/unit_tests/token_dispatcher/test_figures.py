"""The five figures of `collect_stats`, against worked routings and against a count at torch.distributed."""

import dataclasses
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moekit
from moekit.io.figures import Figures
from moekit.moe.shares import RoutedInShares
from tests.compiling import really_compiling
from tests.crossings import crossed
from tests.ranks import device, run_on
from tests.tensors import randn, tensor
from tests.traffic import bytes_leaving
from tests.unit_tests.token_dispatcher.test_all_to_all import CONFIG, make_layer

pytestmark = pytest.mark.any_version

FOUR_EXPERTS = dataclasses.replace(CONFIG, num_moe_experts=4, moe_router_topk=2)


def figures_of(stats):
    return tuple(getattr(stats, name) for name in Figures._fields)


def test_one_rank():
    layer = make_layer(FOUR_EXPERTS, None)
    layer(randn(4, 6), expert_ids=tensor([[0, 1], [0, 1], [0, 2], [0, -1]]))
    assert figures_of(*moekit.collect_stats(layer)) == pytest.approx((4 / 1.75, 1, 1, 1 / 8, 0))
    assert figures_of(*moekit.collect_stats(layer)) == (None, None, None, None, 0)
    assert moekit.collect_stats(layer.router)[0].bytes_sent is None


def test_an_expert_with_under_a_twentieth_of_an_even_load_is_dead():
    router = moekit.Router(dataclasses.replace(FOUR_EXPERTS, moe_router_topk=1, moe_router_pre_softmax=True)).to(
        device()
    )
    ids = torch.repeat_interleave(tensor([4, 5, 191, 200]))  # an even load is 100
    router.route(randn(400, 6), expert_ids=ids[:, None])
    assert moekit.collect_stats(router)[0].dead_experts == 1


def test_a_router_in_a_wrapper_keeps_its_layers_bytes():
    layer = make_layer(FOUR_EXPERTS, None)
    layer.router = torch.nn.Sequential(layer.router)
    assert moekit.collect_stats(layer)[0].bytes_sent == 0


def _two_replicas():
    """Ranks 0 and 1 favour the first rank of their pair, and ranks 2 and 3 the second, so the sums look even."""
    rank = dist.get_rank()
    pair, _ = dist.new_subgroups(2)
    layer = make_layer(FOUR_EXPERTS, pair)
    ids = tensor([[[0, 1], [0, 1]], [[0, 1], [0, 2]], [[2, 3], [2, 3]], [[2, 3], [2, 1]]][rank])
    x = randn(2, 6) * (1 + rank)
    results = {}
    for name, group in {"own": None, "pair": pair, "all": dist.group.WORLD}.items():
        layer(x, expert_ids=ids)
        with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            (results[name],) = moekit.collect_stats(layer, group)
        assert all_reduce.called == (group is not None)
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    with pytest.raises(ValueError, match=rf"lacks \[{rank ^ 1}\]"):
        moekit.collect_stats(layer, across)
    return results


def test_worked_figures_of_a_rank_a_replica_and_the_job():
    ranks = run_on(4, _two_replicas)
    # Each rank sends 40 bytes of counts. A row goes out as 6 values, 2 ids and 2 weights, and comes back as 6 values.
    rows_out_and_back = [(0, 2), (2, 0), (2, 1), (1, 2)]
    own_bytes = [40 + 40 * out + 24 * back for out, back in rows_out_and_back]
    assert [each["own"].bytes_sent for each in ranks] == own_bytes
    assert figures_of(ranks[0]["own"])[:4] == (2, 2, 2, 0)
    assert figures_of(ranks[0]["pair"]) == (2, 7 / 4, 1, 0, sum(own_bytes[:2]))
    for each in ranks:
        assert each["all"].tokens_per_expert.tolist() == [4, 4, 5, 3]
        assert figures_of(each["all"]) == (5 / 4, 7 / 4, 0, 0, sum(own_bytes))
        assert each["all"].z_loss == pytest.approx(sum(rank["own"].z_loss for rank in ranks) / 4)


def past_its_first_call(layer):
    """Which also compares the ranks' configs and weights."""
    layer(randn(1, 6))
    moekit.collect_stats(layer)
    return layer


def _counted(fields, mode):
    layer = past_its_first_call(make_layer(dataclasses.replace(CONFIG, **fields), dist.group.WORLD))
    layer.train(mode != "evaluation")
    torch.manual_seed(dist.get_rank())
    x = randn(3 * dist.get_rank(), 6, grad=mode != "frozen input")
    with bytes_leaving() as sent, torch.autocast(device().type, torch.bfloat16, enabled=mode == "autocast"):
        y = checkpoint(layer, x, use_reentrant=mode == "reentrant") if mode in RECOMPUTED else layer(x)
        y.sum().backward()
    return moekit.collect_stats(layer)[0].bytes_sent, sum(sent)


RECOMPUTED = ("recompute", "reentrant")
DISPATCHERS = [{}, {"moe_token_dispatcher_type": "allgather"}, {"max_rows_per_pass": 4}]


@pytest.mark.parametrize(
    ("fields", "mode"), crossed(DISPATCHERS, [*RECOMPUTED, "frozen input", "autocast", "evaluation"]), ids=str
)
def test_bytes_are_those_that_leave_the_rank(fields, mode):
    for counted, left in run_on(4, _counted, fields, mode):
        assert counted == left > 0


class _DTensorGathers(TorchDispatchMode):
    sent = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # so that the subclass runs first, and its collectives come here
        output = function(*args, **kwargs or {})
        if function is torch.ops._c10d_functional.all_gather_into_tensor.default:
            self.sent += output.nbytes - args[0].nbytes
        return output


def _in_shares():
    layer = make_layer(CONFIG, dist.group.WORLD)
    mesh = init_device_mesh(device().type, (4,))
    layer.routed = RoutedInShares(mesh, layer.experts.placement, dist.group.WORLD, layer.routed.options)
    past_its_first_call(layer)
    with bytes_leaving() as sent, _DTensorGathers() as gathers:
        layer(randn(5, 6, grad=True)).sum().backward()  # shares of 2, 2, 1 and 0 tokens
    assert gathers.sent
    return moekit.collect_stats(layer)[0].bytes_sent, sum(sent) + gathers.sent


def test_bytes_include_the_gathering_of_shares():
    for counted, left in run_on(4, _in_shares):
        assert counted == left


@really_compiling()
def _compiled(fields):
    layer, plain = (make_layer(dataclasses.replace(CONFIG, **fields), dist.group.WORLD) for _ in range(2))
    layer.compile(backend="aot_eager")
    x = randn(5, 6, grad=True)
    for call in range(4):  # the second call finds the checksum that the first has kept, and is compiled for that
        with torch.compiler.set_stance("fail_on_recompile" if call > 1 else "default"):
            layer(x).sum().backward()
        plain(x).sum().backward()
        assert figures_of(*moekit.collect_stats(layer)) == figures_of(*moekit.collect_stats(plain))


@pytest.mark.slow
@pytest.mark.parametrize("fields", DISPATCHERS[:2], ids=str)
def test_a_compiled_layer_counts_and_is_not_compiled_again(fields):
    run_on(2, _compiled, fields)
