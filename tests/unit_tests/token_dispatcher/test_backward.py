"""Whichever gradients are asked for, all ranks run the same collectives, and each gradient is in its stream's order."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from moekit.distributed.collectives import AllToAll
from moekit.distributed.traffic import ByteCounter
from moekit.kernels.experts.op import Options, fused_experts
from moekit.kernels.experts.operands import ExpertWeights
from moekit.kernels.experts.wgrad import DeferredWgrad
from moekit.moe.replicas import Replicas
from tests.ranks import device, run_on
from tests.replicas import watching_replicas
from tests.tensors import assert_near, gradients, randn, tensor
from tests.unit_tests.moe.test_state import dp_and_ep
from tests.unit_tests.token_dispatcher.test_all_to_all import CONFIG, make_layer

SHARED = dataclasses.replace(CONFIG, moe_shared_expert_intermediate_size=4, moe_aux_loss_coeff=0.0)
WAYS = [
    {},
    {"moe_token_dispatcher_type": "allgather"},
    {"max_rows_per_pass": 3},
    {"overlap_chunks": 2, "max_rank_load": 1.0},
    {"dispatch_dtype": "fp8"},
    {"max_rank_load": 1.0},
    {"max_rank_load": 1.0, "max_rows_per_pass": 3, "moe_grouped_gemm": False},
]
# What trains on ranks 0 and 1, and which of that is asked for. "before" makes rank 0's input.
REQUESTS = [
    ("before experts", "before experts", ""),
    ("before experts router", "before experts router", "before experts.weight2"),
    ("before shared_experts", "before shared_experts", ""),
    ("before experts", "before router", ""),
    ("experts", "shared_experts", ""),
]


def _model(config, group):
    layer = make_layer(config, group)
    layer.before = torch.nn.Linear(6, 6).to(device())
    return layer


def _loss(model, parameters=None):
    """Rank 0 sends all its tokens to its own experts. Rank 1 has none, and its input comes from nowhere."""
    parameters = parameters or dict(model.named_parameters())
    torch.manual_seed(0)
    x = torch.randn(9, 6).to(device()) @ parameters["before.weight"] + parameters["before.bias"]
    if dist.get_rank():
        x = torch.empty(0, 6, device=device())
    ids = tensor([[0, 1, 2]]).expand(len(x), 3)
    return torch.func.functional_call(model, parameters, x, {"expert_ids": ids}).sin().sum()


def _asking_for_some(way):
    for *trains, asked in REQUESTS:
        model = _model(dataclasses.replace(SHARED, **way), dist.group.WORLD)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.startswith(tuple(trains[dist.get_rank()].split())))
        with watching_replicas() as replicated:
            _loss(model).backward()
        assert replicated.called == ("max_rank_load" in way)
        wanted = tuple(asked.split()) or ""
        expected = {
            name: each for name, each in gradients(model).items() if name.startswith(wanted) and each is not None
        }
        inputs = {name: model.get_parameter(name) for name in gradients(model) if name.startswith(wanted)}

        found = torch.autograd.grad(_loss(model), list(inputs.values()), allow_unused=True)
        assert_near({name: each for name, each in zip(inputs, found, strict=True) if each is not None}, expected)
        model.zero_grad()
        _loss(model).backward(inputs=list(inputs.values()))
        assert_near({name: each for name, each in gradients(model).items() if each is not None}, expected)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_asking_for_some_gradients_gives_those_of_a_whole_backward(way):
    run_on(2, _asking_for_some, way)


def _through_torch_func():
    model = _model(dataclasses.replace(SHARED, moe_grouped_gemm=False), dist.group.WORLD)
    _loss(model).backward()
    everything = {name: each.detach() for name, each in model.named_parameters()}
    asked = {name: everything[name] for name in ("before.weight", "experts.weight2")}
    found = torch.func.grad(lambda some: _loss(model, everything | some))(asked)
    assert_near(found["experts.weight2"], model.experts.weight2.grad)
    assert_near(found["before.weight"], torch.zeros(6, 6) if dist.get_rank() else model.before.weight.grad)


def test_torch_func_with_a_rank_whose_input_comes_from_nowhere():
    run_on(2, _through_torch_func)


def _chunks_under_fsdp(dtype):
    """One replica takes four chunks, and the other takes one."""
    mesh = dp_and_ep()
    plain, layer = (
        make_layer(dataclasses.replace(CONFIG, max_rows_per_pass=most), mesh.get_group("ep")) for most in (None, 6)
    )
    layers = [torch.nn.Sequential(each, copy.deepcopy(each)) for each in (plain, layer)]
    for each in (*layers[0], *layers[1]):
        fully_shard(each.experts, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(dtype, output_dtype=torch.float32))
    calls = []
    layers[1][0].experts.register_forward_hook(lambda *_: calls.append(None))
    torch.manual_seed(dist.get_rank())
    x = randn(2 if mesh.get_local_rank("dp") else 12, 6)

    with torch.no_grad():
        assert_near(layers[1](x), layers[0](x), dtype)
    assert len(calls) == (1 if mesh.get_local_rank("dp") else 4)
    for reentrant in (None, False, True):
        results = []
        for model in layers:
            model.zero_grad()
            leaf = x.clone().requires_grad_()
            y = model(leaf) if reentrant is None else checkpoint(model, leaf, use_reentrant=reentrant)
            y.square().sum().backward()
            own = {name: each.to_local() if "experts" in name else each for name, each in gradients(model).items()}
            results.append({"y": y, "dx": leaf.grad, **own})
        assert_near(results[1], results[0], dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_replicas_that_shard_their_experts_may_take_different_numbers_of_chunks(dtype):
    run_on(4, _chunks_under_fsdp, dtype)


def _replicating_on_itself(into_main_grad, deferred):
    """Per-expert matrices as under Megatron's DDP, of which the first is replicated. Its copy is expert 2."""
    torch.manual_seed(0)
    experts = ExpertWeights(*([randn(*shape, grad=True) for _ in range(2)] for shape in ((10, 6), (6, 5))))
    matrices = experts.weight1 + experts.weight2
    x, weights, ids = randn(6, 6, grad=True), randn(6, 1), tensor([[0], [1], [2]] * 2)
    plain = fused_experts(x, ids % 2, weights, experts, Options("swiglu", "auto"))
    expected = torch.autograd.grad(plain.sum(), matrices)
    for each in matrices:
        vars(each).update(main_grad=torch.zeros_like(each), grad_added_to_main_grad=False)
    replicas = Replicas([0], AllToAll(None, [1], [1], ByteCounter()), 4, 2, False)
    options = Options("swiglu", "auto", into_main_grad=into_main_grad, deferred=deferred)
    return replicas.run(fused_experts, x, ids, weights, experts, options), matrices, expected


def _nodes(node):
    return {node}.union(*(_nodes(each) for each, _ in node.next_functions if each is not None))


def test_a_node_that_writes_to_main_grad_also_gives_that_parameter_a_gradient():
    """Autograd makes the stream of DDP's hook wait only for the nodes from which it gets one."""
    y, matrices, expected = _replicating_on_itself(into_main_grad=True, deferred=None)
    seen = [each.main_grad.clone() for each in matrices]
    writes = []

    def check(node, outputs):
        edges = zip(node.next_functions, outputs, strict=False)
        given = {getattr(edge, "variable", None) for (edge, _), output in edges if output is not None}
        for matrix, before in zip(matrices, seen, strict=True):
            if not torch.equal(matrix.main_grad, before):
                writes.append(matrix in given)
                before.copy_(matrix.main_grad)

    for node in _nodes(y.grad_fn):
        node.register_hook(lambda outputs, _, node=node: check(node, outputs))
    y.sum().backward()
    assert writes == [True] * 6  # the op's four, and the two of the replicated expert
    for matrix, gradient in zip(matrices, expected, strict=True):
        assert_near(matrix.main_grad, gradient)
        assert not matrix.grad.any()


@pytest.mark.parametrize("into_main_grad", [False, True])
def test_a_delayed_gradient_reaches_its_parameter_whole_and_through_autograd(into_main_grad):
    deferred = DeferredWgrad()
    y, matrices, expected = _replicating_on_itself(into_main_grad, deferred)
    y.sum().backward()
    assert all(each.grad is None for each in matrices)
    deferred.pop()()
    for matrix, gradient in zip(matrices, expected, strict=True):
        assert_near(matrix.main_grad + matrix.grad, gradient)
