"""Two levels, FP8 and replicas, alone and together, against one process."""

import dataclasses
import warnings
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import moekit
from moekit.cli.bench.meters import sent_bytes
from moekit.moe.routed import LocalExperts
from tests.compiling import really_compiling
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, poisoned_memory, randn, tensor
from tests.traffic import on_nodes
from tests.unit_tests.kernels.test_fp8 import by_definition
from tests.unit_tests.token_dispatcher.test_all_to_all import CONFIG, make_layer, start_dispatch

BASE = dataclasses.replace(CONFIG, num_moe_experts=16, moe_aux_loss_coeff=0.0)


def layer_with(group=None, **options):
    return make_layer(dataclasses.replace(BASE, **options), group or dist.group.WORLD)


def watch_ids(layer):
    """The ids of each call of the experts from now on. A hook would stop the replicas."""
    seen = []
    forward = layer.experts.forward
    layer.experts.forward = lambda x, ids, *rest, **named: seen.append(ids) or forward(x, ids, *rest, **named)
    layer.experts.same_forward = layer.experts.forward
    return seen


class Case(NamedTuple):
    options: dict
    token_counts: list
    nodes: list  # for "auto"
    hot_experts: int = 16  # only so many are chosen
    frozen: tuple = ()  # (rank, name) pairs, where the name is "x", "router" or "experts"
    reentrant: bool | None = None
    seed: int = 0


def draw_inputs(case):
    torch.manual_seed(case.seed)
    for count in case.token_counts:
        ids = torch.rand(count, case.hot_experts).argsort(1)[:, :3].to(device())
        yield randn(count, 6), randn(count, 6), randn(count) > 1, ids


def in_one_process(case):
    """With FP8, the experts get x and dY as rounded by the definition, and the router does not."""
    rank, size = dist.get_rank(), dist.get_world_size()
    whole = make_layer(dataclasses.replace(BASE, moe_grouped_gemm=False), None)
    rounded = by_definition if case.options.get("dispatch_dtype") else lambda each: each
    for source, (x, dy, padding, ids) in enumerate(draw_inputs(case)):
        x.requires_grad_()
        y = whole.experts(x - x.detach() + rounded(x.detach()), *whole.router.route(x, padding, expert_ids=ids))
        whole.router.zero_grad()
        y.backward(rounded(dy))
        if source == rank:
            expected = {"y": y, "dx": x.grad, "router.weight": whole.router.weight.grad}
    return expected | {f"experts.{name}": grad.chunk(size)[rank] for name, grad in gradients(whole.experts).items()}


def across_ranks(layer, case):
    rank = dist.get_rank()
    x, dy, padding, ids = list(draw_inputs(case))[rank]
    x.requires_grad_((rank, "x") not in case.frozen)
    for name in ("router", "experts"):
        getattr(layer, name).requires_grad_((rank, name) not in case.frozen)
    layer.zero_grad()
    arguments = (x, padding, None, ids)
    y = layer(*arguments) if case.reentrant is None else checkpoint(layer, *arguments, use_reentrant=case.reentrant)
    y.backward(dy)
    return {"y": y, **({"dx": x.grad} if x.requires_grad else {}), **gradients(layer)}


def _against_one_process(case):
    with on_nodes(case.nodes), poisoned_memory():
        layer = layer_with(**case.options)
        received = watch_ids(layer)
        first, second = across_ranks(layer, case), across_ranks(layer, case)
    expected = in_one_process(case)
    assert_near(first, {name: expected[name] for name in first})
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert max(map(len, received)) <= (case.options.get("max_rows_per_pass") or sum(case.token_counts))


@st.composite
def cases(draw, size):
    static = draw(st.sampled_from([False, False, False, True]))
    options = {
        "ranks_per_node": draw(st.sampled_from(["auto", 2, size // 2, None])),
        "dispatch_dtype": draw(st.sampled_from(["fp8", None])),
        "max_rank_load": None if static else draw(st.sampled_from([1.0, 1.3, None])),
        "max_rows_per_pass": None if static else draw(st.sampled_from([None, None, 9])),
        "static_dispatch": static,
        "moe_token_dispatcher_type": draw(st.sampled_from(["alltoall", "allgather"])),
        "moe_grouped_gemm": draw(st.booleans()),
    }
    counts = draw(st.lists(st.sampled_from([7, 0, 1, 12]), min_size=size, max_size=size))
    reentrant = draw(st.sampled_from([None, False, True]))
    names = ["router", "experts"] + ["x"] * (not reentrant)
    frozen = draw(st.lists(st.tuples(st.integers(1, size - 1), st.sampled_from(names)), max_size=3))
    labels = draw(st.lists(st.integers(0, 2), min_size=size, max_size=size))
    hot = draw(st.sampled_from([3, 16, 6]))
    return Case(
        options, counts[:1] * size if static else counts, labels, hot, frozen, reentrant, draw(st.integers(0, 99))
    )


@pytest.mark.parametrize("size", [4, pytest.param(8, marks=pytest.mark.exhaustive)])
@settings(max_examples=16)
@given(data=st.data())
def test_any_combination_gives_one_process_s_results_and_the_same_bits_twice(size, data):
    run_on(size, _against_one_process, data.draw(cases(size)))


EVERYTHING = {"ranks_per_node": "auto", "dispatch_dtype": "fp8", "max_rank_load": 1.0}
WHOLLY_FROZEN = tuple((1, name) for name in ("x", "router", "experts"))
ONLY_EXPERTS = (*((rank, name) for rank in range(4) for name in ("x", "router")), (2, "experts"))


@pytest.mark.parametrize("max_rows", [None, 3])
@pytest.mark.parametrize("frozen", [(), WHOLLY_FROZEN, ONLY_EXPERTS], ids=["all train", "one frozen", "only experts"])
def test_all_together_under_full_skew_on_uneven_strided_nodes(max_rows, frozen):
    options = EVERYTHING | {"max_rows_per_pass": max_rows}
    run_on(4, _against_one_process, Case(options, [4, 2, 0, 3], [0, 1, 0, 0], 3, frozen, reentrant=False))


def _compiled(max_rows):
    case = Case(EVERYTHING | {"max_rows_per_pass": max_rows}, [5, 3, 0, 6], [0, 0, 1, 1], hot_experts=4)
    with on_nodes(case.nodes), really_compiling():
        layer = layer_with(**case.options)
        layer.compile(backend="aot_eager")
        actual = across_ranks(layer, case)
    assert_near(actual, in_one_process(case))


@pytest.mark.slow
@pytest.mark.parametrize("max_rows", [None, 8])
def test_all_together_in_a_compiled_layer(max_rows):
    run_on(4, _compiled, max_rows)


def _worked_hops():
    """The token of two_level.py's example."""
    layer = layer_with(num_moe_experts=8, moe_router_topk=4, ranks_per_node=2)
    ids = tensor([[0, 4, 6, 7]])[: dist.get_rank() == 1]
    routing = moekit.Routing(ids, torch.ones_like(ids).float())
    pending, handle = start_dispatch(layer.token_dispatcher, randn(len(ids), 6), routing)
    return handle.collective.across.send_counts, handle.collective.within.send_counts, pending().expert_ids.tolist()


def test_a_token_crosses_to_a_node_once():
    assert run_on(4, _worked_hops) == [
        ([0, 0, 0, 0], [0, 0, 0, 0], [[0, -1, -1, -1]]),
        ([0, 1, 0, 1], [1, 0, 0, 0], []),
        ([0, 0, 0, 0], [0, 0, 0, 0], [[-1, 0, -1, -1]]),
        ([0, 0, 0, 0], [0, 0, 1, 1], [[-1, -1, 0, 1]]),
    ]


def _cost_of_a_step(options, ids):
    with on_nodes([0, 0, 1, 1]):
        groups = len(dist.distributed_c10d._world.pg_map)
        layer = layer_with(**options)
        x = randn(len(ids), 6, grad=True)
        layer(x, expert_ids=tensor(ids))
    assert layer.token_dispatcher.relays is not None
    assert len(dist.distributed_c10d._world.pg_map) == groups
    layer.token_dispatcher.traffic.pop()
    received = watch_ids(layer)
    on_wire = sent_bytes(lambda: layer(x, expert_ids=tensor(ids)).sum().backward())
    assert layer.token_dispatcher.traffic.pop() == on_wire
    exchange = type(layer.token_dispatcher.count_exchange)
    with patch.object(exchange, "read", autospec=True, side_effect=exchange.read) as read:
        layer(x, expert_ids=tensor(ids))
    return read.call_count, int((received[0] >= 0).sum())


BALANCED = [[0, 5, 10], [15, 1, 6], [11, 12, 2], [7, 8, 13]]


@pytest.mark.parametrize(
    ("options", "ids", "syncs", "routes"),
    [
        (EVERYTHING, BALANCED, 1, [12] * 4),
        (EVERYTHING, [[0, 1, 2]] * 4, 2, [12] * 4),
        (EVERYTHING | {"max_rank_load": 2.0}, [[0, 1, 2]] * 4, 2, [24, 24, 0, 0]),
        (EVERYTHING | {"max_rank_load": None}, [[0, 1, 2]] * 4, 1, [48, 0, 0, 0]),
    ],
)
def test_the_syncs_loads_and_bytes_of_a_step(options, ids, syncs, routes):
    assert run_on(4, _cost_of_a_step, options, ids) == [(syncs, each) for each in routes]


def _fp8_against_rounded_rows(dtype, width, options):
    """Bit for bit. Token 0 has a NaN, and token 1 an infinity in its gradient, as fp16 has when it overflows."""
    torch.manual_seed(dist.get_rank())
    x, dy = randn(9, width, dtype=dtype), randn(9, width, dtype=dtype) / 64
    x[0, -1], dy[1, 0] = torch.nan, torch.inf
    routing = moekit.Routing(torch.rand(9, 16).argsort(1)[:, :3].to(device()), randn(9, 3))
    results = []
    for dispatch_dtype, x_in, dy_in in (("fp8", x, dy), (None, by_definition(x), by_definition(dy))):
        layer = layer_with(hidden_size=width, params_dtype=dtype, dispatch_dtype=dispatch_dtype, **options)
        experts = LocalExperts(layer.experts, layer.experts)
        y = layer.routed(x_in.requires_grad_(), routing, experts)
        y.backward(dy_in)
        results.append([y, x_in.grad, *gradients(layer.experts).values()])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    y, dx, *of_experts = results[0]
    assert (~y.isfinite()).any(1).tolist() == [True] + [False] * 8
    assert (~dx.isfinite()).any(1).tolist() == [True, True] + [False] * 7
    return all(each.isfinite().all() for each in of_experts)


@pytest.mark.parametrize(
    ("dtype", "width", "options"),
    [
        (torch.bfloat16, 7, {}),
        (torch.float16, 130, {"ranks_per_node": 2}),
        (torch.bfloat16, 256, {"ranks_per_node": 2, "max_rows_per_pass": 8}),
        (torch.bfloat16, 144, {"ranks_per_node": 2, "backend": "triton"}),
    ],
)
def test_fp8_is_16_bit_dispatch_of_rows_that_were_rounded_beforehand(dtype, width, options):
    assert not all(run_on(4, _fp8_against_rounded_rows, dtype, width, options))


def _overflow_is_seen():
    layer = layer_with(dispatch_dtype="fp8")
    optimizer = torch.optim.SGD(layer.experts.parameters(), lr=1)
    scales = []
    for scale in (2.0**4, 2.0**17):
        scaler = torch.amp.GradScaler(device().type, init_scale=scale)
        optimizer.zero_grad()
        with torch.autocast(device().type, torch.float16):
            y = layer(randn(4, 6), expert_ids=tensor(BALANCED))
        scaler.scale(y.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


def test_the_loss_scaler_sees_an_overflow_through_fp8():
    assert run_on(4, _overflow_is_seen) == [[2.0**4, 2.0**16]] * 4


def _with_wrapped_experts():
    case = Case({"max_rank_load": 1.0}, [5] * 4, [], hot_experts=3)
    layer = layer_with(**case.options)
    if dist.get_rank() == 2:
        forward = layer.experts.forward
        layer.experts.forward = lambda x, ids, weights, num_routes: forward(x, ids, weights, num_routes)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        actual = across_ranks(layer, case)
    assert_near(actual, in_one_process(case))
    assert any("makes no replicas" in str(each.message) for each in said)


def test_no_replica_is_made_past_code_that_a_copy_would_skip():
    run_on(4, _with_wrapped_experts)


def _with_a_hook_on_one_rank():
    """It switches off the busiest expert."""
    results = []
    for options in ({"max_rank_load": 1.0}, {}):
        layer = layer_with(**options)
        if dist.get_rank() == 0:
            layer.experts.register_forward_pre_hook(lambda _, a: (a[0], a[1], a[2] * (a[1] != 0), *a[3:]))
        results.append(across_ranks(layer, Case(options, [5] * 4, [], hot_experts=3)))
    assert_near(*results)


def test_a_hook_sees_all_the_routes_of_its_experts():
    run_on(4, _with_a_hook_on_one_rank)


def _refusals():
    for size in (3, 8):
        with pytest.raises(ValueError, match=f"ranks_per_node={size} does not divide the 4 ranks"):
            layer_with(ranks_per_node=size)
    for option, value in (EVERYTHING | {"ranks_per_node": None}).items():
        layer = layer_with(**({option: value} if dist.get_rank() == 1 else {}))
        layer._audit = None  # as under Megatron, so that the plain ranks go straight to their counts
        with pytest.raises(
            ValueError, match=f"{option} is {getattr(BASE, option)!r} on rank 0 and {value!r} on rank 1"
        ):
            layer(randn(3, 6))
    in_one_chunk = {"max_rows_per_pass": 100}
    for option, others in (("dispatch_dtype", {}), ("dispatch_dtype", in_one_chunk), ("max_rank_load", {})):
        layer = layer_with(moe_grouped_gemm=False, **{option: EVERYTHING[option]}, **others)
        y = layer(randn(4, 6, grad=True), expert_ids=tensor([[0, 1, 2]] * 4))
        with pytest.raises(NotImplementedError, match=f"{option}.* has no second derivative"):
            y.sum().backward(create_graph=True)


def test_refusals_on_ranks():
    run_on(4, _refusals)


@pytest.mark.parametrize(
    "options",
    [
        {"ranks_per_node": 0},
        {"ranks_per_node": "8"},
        {"ranks_per_node": True},
        {"dispatch_dtype": torch.float8_e4m3fn},
        {"max_rank_load": 0.9},
        {"max_rank_load": float("nan")},
        {"max_rank_load": 1.1, "static_dispatch": True},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        dataclasses.replace(BASE, **options)
