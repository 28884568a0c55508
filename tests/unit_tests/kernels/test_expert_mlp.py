import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from moekit import expert_mlp
from moekit.kernels.experts import cpu, grouped_mm
from moekit.kernels.experts.activations import Activation
from moekit.kernels.experts.op import backward_op, forward_op
from moekit.kernels.experts.operands import Call, ExpertWeights, Needs
from moekit.kernels.permute.permutation import sort_in_torch
from moekit.torch_internals import TorchDispatchMode
from tests.crossings import exhaustive
from tests.ranks import device
from tests.tensors import assert_near, poisoned_memory, randn, tensor
from tests.unit_tests.kernels.definition import expected, make_inputs, results

each_backend = pytest.mark.parametrize("backend", ["cpu", "grouped_mm", "triton"])
# In the other two dtypes, triton/test_twins.py has the interpreter's quick cases.
each_backend_and_dtype = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        *itertools.product(["cpu", "grouped_mm"], [torch.float32, torch.bfloat16, torch.float16]),
        ("triton", torch.bfloat16),
        exhaustive("triton", torch.float32),
        exhaustive("triton", torch.float16),
    ],
    ids=str,
)

# The argument, the function that it stands for, and whether it is gated.
ACTIVATIONS = [
    ("swiglu", F.silu, True),
    ("geglu", F.gelu, True),
    ("quick_geglu", lambda z: z / (1 + torch.exp(-1.702 * z)), True),
    ("tanh_geglu", lambda z: F.gelu(z, approximate="tanh"), True),
    ("silu", F.silu, False),
    ("gelu", F.gelu, False),
    ("relu", F.relu, False),
    ("squared_relu", lambda z: z.clamp(min=0) ** 2, False),
    (torch.tanh, torch.tanh, False),
    (torch.Tensor.sigmoid, torch.sigmoid, True),
    (F.mish, F.mish, True),
    (torch.nn.ELU(inplace=True), F.elu, False),
]


def examples_for(backend):
    """The interpreter takes a second for each."""
    return settings(max_examples=8) if backend == "triton" and device().type == "cpu" else settings()


@each_backend_and_dtype
def test_output_and_gradients_match_float64(backend, dtype):
    @examples_for(backend)
    @given(
        sizes=st.tuples(
            st.integers(9, 40), st.integers(9, 33), st.integers(3, 19), st.integers(1, 9), st.integers(1, 4)
        ),
        activation=st.sampled_from(ACTIVATIONS),
        bias=st.booleans(),
        per_expert=st.booleans(),
        seed=st.integers(0, 1000),
    )
    def check(sizes, activation, bias, per_expert, seed):
        torch.manual_seed(seed)
        argument, function, gated = activation
        assume(backend != "triton" or isinstance(argument, str))
        ids, inputs = make_inputs(*sizes, gated, bias, dtype)
        if function is F.relu:
            # On a grid Z is exact in every dtype, so rounding cannot move it across ReLU's kink.
            for name in {"x", "weight1", "bias1"} & set(inputs):
                inputs[name] = inputs[name].detach().mul(2).round().div(2).requires_grad_()
        dy = randn(*sizes[:2], dtype=dtype)
        passed = {name: list(each) if per_expert and name[-1].isdigit() else each for name, each in inputs.items()}
        with poisoned_memory():
            actual = results(expert_mlp(expert_ids=ids, **passed, activation=argument, backend=backend), inputs, dy)
        assert actual["y"].dtype == dtype
        assert_near(actual, expected(ids, inputs, dy, function, gated), dtype)

    check()


@each_backend_and_dtype
def test_tiny_shapes_are_exact_on_small_integers(backend, dtype):
    """With a handful of elements, one cancellation hides the scale that a bound on rounding needs."""

    @examples_for(backend)
    @given(
        sizes=st.tuples(st.integers(0, 6), *(st.integers(1, most) for most in (8, 4, 3, 2))), seed=st.integers(0, 1000)
    )
    def check(sizes, seed):
        torch.manual_seed(seed)
        ids, inputs = make_inputs(*sizes, gated=False, dtype=dtype)
        inputs = {name: each.detach().sign().requires_grad_() for name, each in inputs.items()}
        dy = randn(*sizes[:2]).sign()
        actual = results(expert_mlp(expert_ids=ids, **inputs, activation="relu", backend=backend), inputs, dy)
        torch.testing.assert_close(actual, expected(ids, inputs, dy, F.relu, False), rtol=0, atol=0, check_dtype=False)

    check()


def test_grouped_mm_in_several_blocks_of_rows(monkeypatch):
    monkeypatch.setattr(grouped_mm, "LEAST_BLOCK", 1)
    ids, inputs = make_inputs(tokens=37)
    dy = randn(37, 8)
    with poisoned_memory():
        actual = results(expert_mlp(expert_ids=ids, **inputs, backend="grouped_mm"), inputs, dy)
    assert_near(actual, expected(ids, inputs, dy))


def test_float64():
    ids, inputs = make_inputs(dtype=torch.float64)
    inputs["weights"] = randn(9, 2, dtype=torch.float64, grad=True)
    dy = randn(9, 8)
    assert_near(results(expert_mlp(expert_ids=ids, **inputs), inputs, dy), expected(ids, inputs, dy), torch.float64)


@each_backend
def test_strided_and_misaligned_inputs(backend):
    ids, inputs = make_inputs()
    inputs["x"] = randn(8, 9).T.requires_grad_()
    inputs["weights"] = randn(9, 4)[:, ::2].requires_grad_()
    inputs["weight1"] = randn(4, 8, 16).mT.requires_grad_()
    inputs["weight2"] = randn(4 * 8 * 8 + 1)[1:].view(4, 8, 8).requires_grad_()
    dy = randn(1, 1).expand(9, 8)
    actual = results(expert_mlp(expert_ids=ids.int(), **inputs, backend=backend), inputs, dy)
    assert_near(actual, expected(ids, inputs, dy))


@each_backend
def test_idle_experts_gradient_is_written(backend):
    weight1, weight2 = (tensor([[[1.0]]] * 3, requires_grad=True) for _ in range(2))
    ones = tensor([[1.0]] * 3)
    with poisoned_memory():
        expert_mlp(ones, tensor([[0], [0], [2]]), ones, weight1, weight2, None, None, "relu", backend).sum().backward()
    assert weight1.grad.flatten().tolist() == weight2.grad.flatten().tolist() == [2, 0, 1]


@each_backend
def test_unused_slots_are_never_read(backend):
    ids, inputs = make_inputs()
    ids[3], dy = -1, randn(9, 8)
    clean = expected(ids, inputs, dy)
    with torch.no_grad():
        inputs["x"][3] = dy[3] = inputs["weights"][ids < 0] = torch.nan
    assert_near(results(expert_mlp(expert_ids=ids, **inputs, backend=backend), inputs, dy), clean)


@each_backend
def test_autocast_computes_in_bf16_and_returns_fp32_gradients(backend):
    ids, inputs = make_inputs()
    dy = randn(9, 8)
    with torch.autocast(device().type, torch.bfloat16):
        y = expert_mlp(expert_ids=ids, **inputs, backend=backend)
    actual = results(y, inputs, dy)
    assert y.dtype == torch.bfloat16
    assert actual["weight1"].dtype == torch.float32
    assert_near(actual, expected(ids, inputs, dy), torch.bfloat16)


@each_backend
@pytest.mark.parametrize("trained", ["x", "weights", "weight1", "weight2", "bias1", "bias2"])
def test_one_gradient_alone(backend, trained):
    ids, inputs = make_inputs()
    inputs = {name: each.requires_grad_(name == trained) for name, each in inputs.items()}
    dy = randn(9, 8)
    assert_near(results(expert_mlp(expert_ids=ids, **inputs, backend=backend), inputs, dy), expected(ids, inputs, dy))


@each_backend
def test_some_experts_frozen(backend):
    ids, inputs = make_inputs(tokens=30, bias=False)
    dy = randn(30, 8)
    lists = {
        name: [each.detach().requires_grad_(expert in (1, 2)) for expert, each in enumerate(inputs[name])]
        for name in ("weight1", "weight2")
    }
    expert_mlp(inputs["x"].detach(), ids, inputs["weights"].detach(), **lists, backend=backend).backward(dy)
    for name, tensors in lists.items():
        assert [each.grad is None for each in tensors] == [True, False, False, True]
        assert_near(torch.stack([tensors[1].grad, tensors[2].grad]), expected(ids, inputs, dy)[name][1:3])


class GemmCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.overloadpacket.__name__ in ("mm", "addmm", "_grouped_mm")
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("backend", [cpu, grouped_mm])
@pytest.mark.parametrize(
    ("x", "weight1", "weight2", "gemms"),
    [(True, True, True, 4), (True, False, False, 2), (False, True, True, 3), (False, False, True, 1)],
)
def test_frozen_tensors_skip_their_gemms(backend, x, weight1, weight2, gemms):
    experts = ExpertWeights(randn(1, 16, 8), randn(1, 8, 8))
    call = Call(randn(4, 8), randn(4, 1), experts, sort_in_torch(tensor([[0]] * 4), 1, 4), Activation("silu", True))
    _, z = backend.forward(call, True)
    with GemmCounter() as counter:
        backend.backward(call, z, randn(4, 8), Needs(x, False, [weight1], [weight2], False, False))
    assert counter.count == gemms


def test_grouped_mm_never_reads_a_value_on_the_host():
    """Meta tensors have no values, so any host sync, or any tensor made on another device, would raise."""

    def meta(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    experts = ExpertWeights([meta(10, 12)] * 3, [meta(12, 5)] * 3, meta(3, 10), meta(3, 12))
    permutation = sort_in_torch(meta(7, 2, dtype=torch.int64), 3, 14)
    call = Call(meta(7, 12), meta(7, 2, dtype=torch.float32), experts, permutation, Activation("silu", True))
    y, z = grouped_mm.forward(call, True)
    gradients = grouped_mm.backward(call, z, y, Needs(True, True, [True] * 3, [True] * 3, True, True))
    assert [list(each.shape) for each in gradients[:-1]] == [[7, 12], [7, 2], [3, 10, 12], [3, 12, 5], [3, 10], [3, 12]]


@each_backend
def test_only_x_and_z_are_kept(backend):
    ids, inputs = make_inputs(tokens=64, hidden=32, width=8, k=4, dtype=torch.bfloat16)
    given_storages = {each.untyped_storage().data_ptr() for each in inputs.values()}
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        expert_mlp(expert_ids=ids, **inputs | {"weight1": list(inputs["weight1"])}, backend=backend)
    new = [each for each in kept if each.untyped_storage().data_ptr() not in given_storages]
    assert [list(each.shape) for each in new if each.is_floating_point()] == [[64 * 4, 16]]


@each_backend
def test_the_same_input_gives_the_same_bits(backend):
    _, inputs = make_inputs(tokens=300, k=4)
    ids, dy = randn(300, 5).topk(4).indices - 1, randn(300, 8)
    first, second = (results(expert_mlp(expert_ids=ids, **inputs, backend=backend), inputs, dy) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@each_backend
@pytest.mark.slow
def test_ops_are_registered_correctly(backend):
    ids, inputs = make_inputs(hidden=6, width=5)
    x, weights, weight1, weight2, bias1, _ = inputs.values()
    lists = [weight1], [each.detach().requires_grad_() for each in weight2], [bias1], []
    rest = (*sort_in_torch(ids.abs(), 4, ids.numel()), *Activation("silu", True))
    arguments = (backend, True, False, x, weights, *lists, *rest)
    assert set(torch.library.opcheck(torch.ops.moekit.expert_mlp, arguments).values()) == {"SUCCESS"}

    with torch.no_grad():
        y, z = forward_op(*arguments)
    lists = [[each.detach() for each in tensors] for tensors in lists]
    wanted = [True] * 5 + [False], [True] * 4, [True] * 4
    arguments = (backend, z, y, *wanted, x.detach(), weights.detach(), *lists, *rest)
    assert set(torch.library.opcheck(backward_op, arguments).values()) == {"SUCCESS"}


def test_compiles_to_one_graph_whatever_the_routing():
    _, inputs = make_inputs(tokens=8, experts=2, k=1)
    compiled = torch.compile(expert_mlp, fullgraph=True, backend="aot_eager")
    dy = randn(8, 8)
    for call, first in enumerate((4, 8, 1)):
        ids = tensor([[0]] * first + [[1]] * (8 - first))
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_near(results(compiled(expert_ids=ids, **inputs), inputs, dy), expected(ids, inputs, dy))


def test_forward_mode_is_refused():
    ids, inputs = make_inputs()
    x = inputs.pop("x").detach()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: expert_mlp(x, ids, **inputs), (x,), (x,))


def test_a_temporary_activation_lives_until_backward():
    ids, inputs = make_inputs()
    dy = randn(9, 8)
    y = expert_mlp(expert_ids=ids, **inputs, activation=lambda z: z.sin())
    gc.collect()
    assert_near(results(y, inputs, dy), expected(ids, inputs, dy, torch.sin))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"x": randn(3, 3, 8)}, r"must be \[T, H\]"),
        (lambda: {"weights": randn(9, 3)}, r"\[9, 2\] and \[9, 3\]"),
        (lambda: {"expert_ids": randn(9, 2)}, "must be integers"),
        (lambda: {"x": randn(9, 8, dtype=torch.bfloat16)}, "weight1 is torch.float32 .* input is torch.bfloat16"),
        (lambda: {"weight1": randn(16, 8)}, "one matrix per expert"),
        (lambda: {"weight1": randn(4, 16, 7)}, r"weight1 must be \[16, 8\]"),
        (lambda: {"weight2": [randn(8, 8)] * 3}, "weight2 holds 3 experts"),
        (lambda: {"bias2": randn(4, 1)}, r"bias2 must be \[8\]"),
        (lambda: {"activation": "relu"}, "needs weight1 to have F rows"),
        (lambda: {"activation": "swish"}, "activation='swish' is not known"),
        (lambda: {"activation": torch.nn.PReLU(device=device())}, "trainable parameters"),
        (lambda: {"backend": "triton", "activation": torch.tanh}, "backend='triton' has only the activations"),
        (lambda: {"backend": "gpu"}, "backend='gpu' is not known"),
    ],
)
def test_bad_arguments_are_named(change, message):
    ids, inputs = make_inputs()
    with pytest.raises(ValueError, match=message):
        expert_mlp(**{"expert_ids": ids, **inputs, **change()})


@each_backend
@pytest.mark.parametrize("bad", [4, -2, 2**32])
def test_an_id_out_of_range_is_refused(backend, bad):
    ids, inputs = make_inputs()
    ids[5, 1] = bad
    on_cpu = {name: each.cpu() for name, each in inputs.items()}  # on a GPU the check ends the process
    with pytest.raises(ValueError, match=f"between 0 and 3, but one is {bad}"):
        expert_mlp(expert_ids=ids.cpu(), **on_cpu, backend=backend)
