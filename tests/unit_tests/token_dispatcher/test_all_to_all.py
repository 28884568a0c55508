"""The expert-parallel layer against worked values and against one process."""

import dataclasses
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moekit
from moekit.config import DispatchOptions
from moekit.distributed.placement import ExpertPlacement
from moekit.moe.routed import LocalExperts, RoutedExperts
from moekit.token_dispatcher import all_to_all
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, randn, tensor

CONFIG = moekit.MoEConfig(
    hidden_size=6,
    num_moe_experts=8,
    moe_ffn_hidden_size=5,
    moe_router_topk=3,
    gated_linear_unit=True,
    activation_func=F.silu,
    moe_aux_loss_coeff=0.1,
    init_method_std=0.4,
)


def make_layer(config, group):
    torch.manual_seed(5)
    return moekit.MoELayer(config, group).to(device())


def over_the_world(num_experts):
    return RoutedExperts(ExpertPlacement.over(num_experts, dist.group.WORLD), dist.group.WORLD, DispatchOptions())


def start_dispatch(dispatcher, tokens, routing):
    counts = dispatcher.count(tokens, routing, experts_train=True)
    handle = dispatcher.plan(tokens, routing, counts, dispatcher.traffic.in_training)
    return dispatcher.dispatch(tokens, routing, handle), handle


def _worked_dispatch():
    rank = dist.get_rank()
    dispatcher = over_the_world(4).dispatcher
    ids = tensor([[[0, 1], [3, 0], [-1, -1]], [[2, 3], [1, 0], [1, 2]]][rank])
    tokens = tensor([[1.0], [2.0], [3.0]]) + 10 * rank
    routing = moekit.Routing(ids, torch.ones_like(ids).float())
    pending, handle = start_dispatch(dispatcher, tokens, routing)
    work = pending()
    combined = dispatcher.combine(work.rows, handle)
    return work.rows.flatten().tolist(), work.expert_ids.tolist(), work.num_routes, combined.flatten().tolist()


def test_a_token_travels_once_per_rank():
    assert run_on(2, _worked_dispatch) == [
        ([1, 2, 12, 13], [[0, 1], [-1, 0], [1, 0], [1, -1]], 6, [1, 4, 0]),
        ([2, 11, 13], [[1, -1], [0, 1], [-1, 0]], 4, [11, 12, 26]),
    ]


def _scalar_experts(inputs, ids):
    """Each rank's expert is y = w·x with w = 1, and the loss is the mean of all ranks' outputs."""
    x, ids = tensor(inputs[dist.get_rank()]).view(-1, 1), tensor(ids[dist.get_rank()]).long().view(-1, 1)
    w = torch.nn.Parameter(tensor([[[1.0]]]))

    def compute(rows, ids, weights, num_routes):
        return moekit.expert_mlp(rows, ids, weights, w, torch.ones_like(w), activation="relu")

    experts = LocalExperts(torch.nn.ParameterList([w]), compute)
    y = over_the_world(2)(x, moekit.Routing(ids, torch.ones_like(x)), experts)
    (y.sum() / sum(map(len, inputs))).backward()
    return w.grad.item()


@pytest.mark.parametrize(
    ("inputs", "ids", "dw"),
    [
        ([[1.0, 2.0], [3.0, 4.0]], [[0, 1], [0, 1]], [1.0, 1.5]),
        ([[1.0, 2.0], [3.0, 4.0]], [[0, 0], [0, 0]], [2.5, 0]),
        ([[1.0, 2.0], []], [[0, 0], []], [1.5, 0]),
    ],
    ids=["both busy", "idle expert", "empty rank"],
)
def test_worked_expert_gradients(inputs, ids, dw):
    assert run_on(2, _scalar_experts, inputs, ids) == dw


def _router_gradient():
    config = moekit.MoEConfig(
        hidden_size=1, num_moe_experts=2, moe_ffn_hidden_size=1, activation_func=F.relu, add_bias_linear=False
    )
    layer = make_layer(config, dist.group.WORLD)
    layer.router.weight.data.zero_()
    layer.experts.weight1.data.fill_([1, 3][dist.get_rank()])
    layer.experts.weight2.data.fill_(1)
    y = layer(tensor([[1.0]]))
    y.sum().backward()
    return y.item(), layer.router.weight.grad.flatten().tolist()


def test_worked_router_gradient():
    assert run_on(2, _router_gradient) == [(2, [-0.5, 0.5])] * 2


def _against_one_process(config, token_counts, seed=0, frozen=(), reentrant=None):
    """`frozen` holds (rank, name) pairs, where the name is "x", "router" or "experts"."""
    rank, size = dist.get_rank(), dist.get_world_size()
    layer, whole = (
        make_layer(config, dist.group.WORLD),
        make_layer(dataclasses.replace(config, backend="cpu", max_rows_per_pass=None), None),
    )
    torch.manual_seed(seed)
    inputs = [(randn(count, 6, grad=True), randn(count) > 1) for count in token_counts]

    for source, (x, padding) in enumerate(inputs):
        y = whole(x, padding)
        whole.router.zero_grad()
        y.square().sum().backward()
        if source == rank:
            expected = {"y": y, "dx": x.grad, "router.weight": whole.router.weight.grad}
    expected |= {f"experts.{name}": grad.chunk(size)[rank] for name, grad in gradients(whole.experts).items()}

    x, padding = inputs[rank]
    x = x.detach().requires_grad_((rank, "x") not in frozen)
    for name in ("router", "experts"):
        getattr(layer, name).requires_grad_((rank, name) not in frozen)
    y = layer(x, padding) if reentrant is None else checkpoint(layer, x, padding, use_reentrant=reentrant)
    y.square().sum().backward()
    actual = {"y": y, **({"dx": x.grad} if x.requires_grad else {}), **gradients(layer)}
    assert_near(actual, {name: expected[name] for name in actual})
    return int(moekit.collect_stats(layer)[0].tokens_per_expert.sum()) == int((~padding).sum()) * config.moe_router_topk


@pytest.mark.parametrize("size", [2, 4, 8])
@settings(max_examples=12)
@given(data=st.data())
def test_any_token_counts_match_one_process(size, data):
    kind = data.draw(st.sampled_from([{"moe_grouped_gemm": False}, {"backend": "cpu"}, {"backend": "grouped_mm"}]))
    way = data.draw(st.sampled_from([{}, {"moe_token_dispatcher_type": "allgather"}, {"max_rows_per_pass": 5}]))
    config = dataclasses.replace(CONFIG, moe_router_topk=data.draw(st.integers(2, 8)), **kind, **way)
    counts = data.draw(st.lists(st.sampled_from([7, 0, 1, 20]), min_size=size, max_size=size))
    assert all(run_on(size, _against_one_process, config, counts, data.draw(st.integers(0, 99))))


@pytest.mark.parametrize("counts", [[20, 7], [0, 1]])
def test_triton_kernels_route_pack_and_combine(counts):
    assert all(run_on(2, _against_one_process, dataclasses.replace(CONFIG, backend="triton"), counts))


each_way = pytest.mark.parametrize(
    "config",
    [
        CONFIG,
        dataclasses.replace(CONFIG, moe_token_dispatcher_type="allgather"),
        dataclasses.replace(CONFIG, max_rows_per_pass=3),
    ],
    ids=["all-to-all", "all-gather", "chunks"],
)


@each_way
@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(config, reentrant):
    assert all(run_on(2, _against_one_process, config, [9, 0], reentrant=reentrant))


@each_way
@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize(
    "frozen",
    [
        [(1, "x")],
        [(0, "router"), (1, "router")],
        [(1, "x"), (1, "router"), (1, "experts")],
        [(0, "x"), (1, "x"), (0, "router"), (1, "router"), (1, "experts")],
    ],
    ids=["one input", "router", "one whole rank", "all but one rank's experts"],
)
def test_ranks_that_need_different_gradients_do_not_hang(config, frozen, reentrant):
    assert all(run_on(2, _against_one_process, config, [9, 5], frozen=frozen, reentrant=reentrant))


def _as_large_payloads_travel(*arguments, **options):
    with patch.object(all_to_all, "_MAX_COALESCED_BYTES", -1):
        return _against_one_process(*arguments, **options)


@each_way
@pytest.mark.parametrize("counts", [[9, 5], [0, 7]])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_rows_and_routes_in_a_collective_each(config, counts, reentrant):
    assert all(run_on(2, _as_large_payloads_travel, config, counts, reentrant=reentrant))


def _frozen_output_needs_grad():
    return make_layer(CONFIG, dist.group.WORLD).requires_grad_(False)(randn(3, 6)).requires_grad


def test_a_frozen_layer_builds_no_graph():
    assert run_on(2, _frozen_output_needs_grad) == [False, False]


def _interleaved():
    layer = make_layer(CONFIG, dist.group.WORLD)
    torch.manual_seed(dist.get_rank())
    batches = [randn(4, 6), randn(9, 6)]
    started = [start_dispatch(layer.token_dispatcher, x, layer.router.route(x)) for x in batches]
    outputs = [layer.token_dispatcher.combine(layer.experts(*pending()), handle) for pending, handle in started]
    return all(torch.equal(y, layer(x)) for x, y in zip(batches, outputs, strict=True))


def test_micro_batches_can_interleave():
    assert all(run_on(2, _interleaved))


class CopiesToHost(TorchFunctionMode):
    """Counts the calls that would copy from a GPU, which on CPU tensors dispatch no op."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in ("tolist", "cpu", "numpy")
        return function(*args, **(kwargs or {}))


class ValueDependentOps(TorchDispatchMode):
    """Counts the ops whose result or shape the host must wait for."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
            self.count += any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            self.count += bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags))
        return op(*args, **(kwargs or {}))


def count_syncs(function):
    with CopiesToHost() as copies, ValueDependentOps() as ops:
        function()
    return copies.count + ops.count


@pytest.mark.parametrize(
    "sync", [torch.Tensor.tolist, torch.where, lambda x: x[x], lambda x: int(x[0]), lambda x: x.long().bincount()]
)
def test_the_count_of_syncs_sees_each_kind(sync):
    x = tensor([True, False])
    assert count_syncs(lambda: sync(x)) >= 1


def _count_traffic(hidden_size, input_trains):
    layer = make_layer(dataclasses.replace(CONFIG, hidden_size=hidden_size), dist.group.WORLD)
    x = randn(64, hidden_size, grad=input_trains)
    padding = randn(64) > 1
    widths = []
    layer(x, padding)  # the first call also compares the ranks' configs and weights

    def counted(name):
        real = getattr(dist, name)
        return patch.object(
            dist,
            name,
            lambda out, sent, *rest, **named: widths.append(sent.shape[1:].numel()) or real(out, sent, *rest, **named),
        )

    with counted("all_to_all_single"), counted("all_gather_into_tensor"):
        syncs = count_syncs(lambda: layer(x, padding))
    return syncs, widths, x.is_cpu


@pytest.mark.parametrize(
    ("hidden_size", "input_trains", "coalesces_on_cpu"), [(5, True, True), (5, False, False), (2**13, True, False)]
)
def test_one_exchange_of_counts_and_one_host_sync(hidden_size, input_trains, coalesces_on_cpu):
    """The experts' op is opaque to the count, and has a test of its own."""
    routes = 2 * CONFIG.moe_router_topk
    for syncs, widths, on_cpu in run_on(2, _count_traffic, hidden_size, input_trains):
        outward = [hidden_size + routes] if coalesces_on_cpu and on_cpu else [routes, hidden_size]
        assert (syncs, widths) == (1, [1, *outward, hidden_size])


def narrow_weights(router, arguments, routing):
    return moekit.Routing(routing.expert_ids, routing.weights.bfloat16())


def _with_16_bit_weights():
    config = dataclasses.replace(CONFIG, num_moe_experts=600, moe_aux_loss_coeff=0.0)
    layers = [make_layer(config, group) for group in (dist.group.WORLD, None)]
    x = randn(30, 6)
    for layer in layers:
        layer.router.register_forward_hook(narrow_weights)
    assert_near(layers[0](x), layers[1](x))


def test_ids_past_256_survive_beside_16_bit_weights():
    run_on(2, _with_16_bit_weights)


def _with_a_hook_that_writes():
    def double_rows(experts, arguments):
        arguments[0].view(-1).mul_(2)

    split = make_layer(CONFIG, dist.group.WORLD)
    whole = make_layer(CONFIG, None)
    split.experts.register_forward_pre_hook(double_rows)
    whole.experts.register_forward_pre_hook(lambda _, arguments: (2 * arguments[0], *arguments[1:]))
    x = randn(9, 6, grad=True)
    assert_near(*(torch.autograd.grad(layer(x).square().sum(), x)[0] for layer in (split, whole)))


def test_a_hook_on_the_experts_may_reshape_their_rows_and_write_to_them():
    run_on(2, _with_a_hook_that_writes)


def _rows_of_z():
    layer, shapes = make_layer(CONFIG, dist.group.WORLD), []
    torch.manual_seed(dist.get_rank())
    with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.append(each.shape), lambda each: each):
        layer(randn(20, 6))
    return sum(shape[0] for shape in shapes if shape[1:] == (10,) and shape[0] > 2)  # not the two experts' biases


def test_z_has_a_row_per_route_and_none_for_slots_of_other_ranks():
    assert sum(run_on(4, _rows_of_z)) == 4 * 20 * 3
