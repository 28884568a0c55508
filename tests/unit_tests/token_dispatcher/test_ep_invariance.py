"""`moe_ep_invariant_combine`: the bits of one process at every EP, and the gradients of float64."""

import dataclasses
from functools import cache
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from moekit.cli.bench.meters import held_bytes, sent_bytes
from moekit.config import DispatchOptions
from moekit.distributed.placement import ExpertPlacement
from moekit.moe.routed import RoutedExperts
from tests.compiling import really_compiling
from tests.crossings import crossed, exhaustive
from tests.ranks import device, run_on
from tests.replicas import watching_replicas
from tests.tensors import assert_near, gradients, poisoned_memory, randn
from tests.traffic import on_nodes
from tests.unit_tests.token_dispatcher.test_all_to_all import CONFIG, make_layer

BASE = dataclasses.replace(CONFIG, hidden_size=16, moe_router_topk=6, moe_aux_loss_coeff=0.0, moe_router_dtype="fp32")
BF16, FP32 = torch.bfloat16, torch.float32


class Case(NamedTuple):
    ep: int
    dtype: torch.dtype
    options: dict  # which the one process does not have
    token_counts: tuple = (40, 1, 0, 9, 17, 3, 2, 30)  # by rank
    num_experts: int = 24
    nodes: tuple = (0,) * 8
    is_skewed: bool = False
    is_recomputed: bool = False
    is_compiled: bool = False


@cache
def group_of(size):
    return dist.new_subgroups(size)[0]


def layer_for(case, group=None, **options):
    config = dataclasses.replace(BASE, num_moe_experts=case.num_experts, **options)
    layer = make_layer(config, group)
    biases = torch.randn(case.num_experts, config.hidden_size)
    layer.experts.bias2.data.copy_(biases[list(layer.experts.placement.local_experts)])
    return layer.to(case.dtype)


def inputs_of(case, rank):
    """x, its padding, any given experts, and dY. With skew, most routes go to low ids, and a token may repeat one."""
    torch.manual_seed(rank)
    count = case.token_counts[rank]
    x, dy = randn(2, count, BASE.hidden_size, dtype=case.dtype)
    ids = (torch.rand(count, BASE.moe_router_topk) ** 3 * case.num_experts).long().to(device())
    return x.requires_grad_(), randn(count) > 1.5, ids if case.is_skewed else None, dy


def bits(tensor):
    return tensor.detach().contiguous().view(torch.uint8)


def _compare(case, option="moe_ep_invariant_combine", **fields):
    """Whether the bits are one process's, whether there were replicas, and whether there were two levels."""
    group = group_of(case.ep)
    x, padding, ids, dy = inputs_of(case, dist.get_rank())
    alone = layer_for(case, **{option: True}, **fields)
    with on_nodes(case.nodes), poisoned_memory(), watching_replicas() as replicas:
        layer = layer_for(case, group, **{option: True}, **fields, **case.options)
        if case.is_compiled:
            layer.compile(backend="aot_eager")
        arguments = x, padding, None, ids
        y = checkpoint(layer, *arguments, use_reentrant=False) if case.is_recomputed else layer(*arguments)
        y.backward(dy)
    with torch.no_grad():
        is_same = torch.equal(bits(y), bits(alone(*arguments)))

    if option == "moe_ep_invariant_combine":
        _check_gradients(case, group, layer, y, x.grad)
    return is_same, replicas.called, getattr(layer.token_dispatcher, "relays", None) is not None


def _check_gradients(case, group, layer, y, dx):
    """Against the plain loop in float64, which takes all ranks' tokens at once, and the same experts for them."""
    ranks = dist.get_process_group_ranks(group)
    xs, paddings, given_ids, dys = zip(*(inputs_of(case, rank) for rank in ranks), strict=True)
    x, padding = torch.cat(xs), torch.cat(paddings)
    ids = torch.cat(given_ids) if case.is_skewed else layer.router.route(x).expert_ids
    exact = layer_for(case, moe_grouped_gemm=False).double()
    exact_y = exact(x.double(), padding, expert_ids=ids)
    exact_y.backward(torch.cat(dys).double())

    expected = {"y": exact_y.split(list(map(len, xs)))[group.rank()], "dx": xs[group.rank()].grad}
    expected["router.weight"] = exact.router.weight.grad
    own = list(layer.experts.placement.local_experts)
    expected |= {f"experts.{name}": grad[own] for name, grad in gradients(exact.experts).items()}
    dist.all_reduce(layer.router.weight.grad, group=group)
    assert_near({"y": y, "dx": dx, **gradients(layer)}, expected, case.dtype)


@st.composite
def cases(draw, ep, dtype):
    static = draw(st.sampled_from([False, False, False, True]))
    counts = draw(st.tuples(st.sampled_from([1000, 1]) | st.integers(1, 1000), *[st.sampled_from([1, 0, 7, 20])] * 7))
    options = {
        "ranks_per_node": draw(st.sampled_from(["auto", 2, max(ep // 2, 1), None])),
        "max_rank_load": None if static else draw(st.sampled_from([1.0, 1.2, None])),
        "max_rows_per_pass": None if static else draw(st.sampled_from([None, None, 20 + counts[0]])),
        "overlap_chunks": draw(st.sampled_from([1, 1, 3])),
        "static_dispatch": static,
        "moe_token_dispatcher_type": draw(st.sampled_from(["alltoall", "allgather"])),
    }
    return Case(
        ep,
        dtype,
        options,
        counts[1:2] * 8 if static else counts,
        draw(st.sampled_from([24, 8, 32, 40])),
        draw(st.tuples(*[st.integers(0, 1)] * 8)),
        is_skewed=draw(st.booleans()),
        is_recomputed=draw(st.booleans()),
    )


@pytest.mark.parametrize(("ep", "dtype"), crossed([1, 2, 4, 8], [BF16, FP32]), ids=str)
@settings(max_examples=3)
@given(data=st.data())
def test_any_layout_gives_the_bits_of_one_process(ep, dtype, data):
    assert all(is_same for is_same, *_ in run_on(8, _compare, data.draw(cases(ep, dtype))))


UNEVEN = (0, 0, 0, 0, 1, 1, 2, 3)
EVERYTHING = {"ranks_per_node": 2, "max_rank_load": 1.0}


@pytest.mark.parametrize(
    ("case", "has_replicas", "has_relays"),
    [
        (Case(8, FP32, EVERYTHING | {"max_rows_per_pass": 30}, is_skewed=True), True, True),
        (Case(4, BF16, EVERYTHING | {"overlap_chunks": 2}, num_experts=160, is_skewed=True), True, True),
        (Case(8, FP32, {"static_dispatch": True}, (5,) * 8, nodes=UNEVEN), False, True),
        (Case(8, FP32, {"static_dispatch": True}, (5,) * 8, nodes=(0, 1, 1, 2, 2, 2, 2, 3)), False, False),
        (Case(8, FP32, {}, nodes=(0, 1) * 4), False, False),
    ],
    ids=["rows per pass", "overlap", "uneven subtrees", "nodes that are out of line", "alternating nodes"],
)
def test_replicas_and_relays_take_part_where_they_can(case, has_replicas, has_relays):
    assert run_on(8, _compare, case) == [(True, has_replicas, has_relays)] * 8


@pytest.mark.parametrize(("ep", "dtype"), [(2, BF16), (8, FP32)], ids=str)
def test_batch_invariance_alone_gives_other_bits(ep, dtype):
    assert not run_on(8, _compare, Case(ep, dtype, {}), "batch_invariant_mode")[0][0]


@pytest.mark.parametrize("fields", [exhaustive({"backend": "triton"}), {"moe_grouped_gemm": False}], ids=str)
def test_the_other_experts(fields):
    case = Case(4, BF16, EVERYTHING, (4, 2, 1, 0), num_experts=12, is_skewed=True)
    assert run_on(4, _compare, case, **fields) == [(True, True, True)] * 4


def _compiled():
    with really_compiling():
        return _compare(Case(4, BF16, EVERYTHING, is_skewed=True, is_compiled=True))[0]


@pytest.mark.slow
def test_a_compiled_layer_has_the_eager_bits():
    assert all(run_on(4, _compiled))


def _costs(option):
    case = Case(4, BF16, {})
    layer = layer_for(case, dist.group.WORLD, **{option: True})
    x, *_, dy = inputs_of(case, 0)
    layer(x)
    outputs = []
    forward = sent_bytes(lambda: outputs.append(layer(x)))
    ranks = layer.router.route(x).expert_ids // 6
    rows_back = 3 * int((ranks == dist.get_rank()).any(1).sum())  # each other rank has the same tokens
    return forward, sent_bytes(lambda: outputs[0].backward(dy)), held_bytes(layer, x, layer.parameters()), rows_back


def test_only_the_rows_that_return_in_forward_are_wider():
    by_rank = (run_on(4, _costs, option) for option in ("batch_invariant_mode", "moe_ep_invariant_combine"))
    for (forward, backward, held, rows_back), found in zip(*by_rank, strict=True):
        assert found[:2] == (forward + 2 * rows_back * BASE.hidden_size, backward)
        assert found[2] <= held + 64


def _casting_hook():
    case = Case(4, BF16, {})
    layer = layer_for(case, dist.group.WORLD, moe_ep_invariant_combine=True)
    layer.experts.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype))
    with pytest.raises(ValueError, match=r"needs the experts' sums unrounded, but they are .*bfloat16"):
        layer(inputs_of(case, 0)[0])


def test_a_hook_may_not_round_a_rank_s_sums():
    run_on(4, _casting_hook)


@pytest.mark.parametrize(
    ("placement", "options", "fields", "message"),
    [
        (ExpertPlacement(24, 0, 3), {}, {}, "power of two of expert-parallel ranks, not 3"),
        (ExpertPlacement(24, 0, 1, 0, 2), {}, {}, "expert_tensor_parallel_size=2"),
        (ExpertPlacement(24), {"dispatch_dtype": "fp8"}, {}, "dispatch_dtype='fp8'"),
        (ExpertPlacement(24), {}, {"moe_router_topk_limited_devices": 1}, "moe_router_topk_limited_devices=1"),
    ],
)
def test_what_would_change_the_bits_is_refused(placement, options, fields, message):
    options = DispatchOptions(moe_ep_invariant_combine=True, **options)
    with pytest.raises(ValueError, match=f"moe_ep_invariant_combine .*{message}"):
        RoutedExperts(placement, None, options, dataclasses.replace(BASE, **fields))
