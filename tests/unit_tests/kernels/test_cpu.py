"""The choices that the `cpu` back end makes for speed. None may change its results."""

import threading

import pytest
import torch

from moekit import expert_mlp, torch_internals
from moekit.kernels import backends
from moekit.kernels.experts import cpu, cpu_platform
from tests.tensors import assert_near, poisoned_memory, randn, tensor
from tests.unit_tests.kernels.definition import expected, make_inputs, results

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def _three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    backends.forget_choices()
    yield
    backends.forget_choices()
    torch.set_num_threads(before)


def pad_every_expert(monkeypatch):
    arithmetic_for = cpu_platform.arithmetic_for
    monkeypatch.setattr(cpu_platform, "arithmetic_for", lambda *kind: arithmetic_for(*kind)._replace(onednn_from=0))


def assert_right(ids, inputs, dtype):
    dy = randn(*inputs["x"].shape, dtype=dtype)
    with poisoned_memory():
        actual = results(expert_mlp(expert_ids=ids, **inputs, backend="cpu"), inputs, dy)
    assert_near(actual, expected(ids, inputs, dy), dtype)


@each_dtype
@pytest.mark.parametrize("native", [True, False])
def test_with_and_without_16_bit_gemms(dtype, native, monkeypatch):
    monkeypatch.setattr(torch_internals, "onednn_supports", lambda dtype: native)
    assert_right(*make_inputs(dtype=dtype), dtype)


@pytest.mark.parametrize("onednn", [torch.backends.mkldnn.is_available(), False])
@pytest.mark.parametrize("tokens", [1, 500])
def test_sizes_at_which_fp32_changes_its_gemm(onednn, tokens, monkeypatch):
    monkeypatch.setattr(cpu_platform, "onednn_beats_mkl", lambda: onednn)
    ids, inputs = make_inputs(tokens=tokens, hidden=400, width=340, experts=2)
    inputs["weight2"] = randn(2, 400, 680)[..., ::2].requires_grad_()
    assert_right(ids.abs(), inputs, torch.float32)


def test_fp16_products_do_not_overflow_before_they_are_scaled(monkeypatch):
    monkeypatch.setattr(torch_internals, "onednn_supports", lambda dtype: True)
    x, matrix = tensor([[300.0]]).half(), tensor([[[1.0], [1.0]]]).half()
    weight = tensor([[1 / 64]], requires_grad=True)
    y = expert_mlp(x, tensor([[0]]), weight, matrix, matrix[:, :1], backend="cpu")
    y.backward(torch.full_like(y, 256))
    assert (y.item(), weight.grad.item()) == (1406, 256 * 300 * 300)


@each_dtype
@pytest.mark.parametrize("bias", [False, True])
def test_rows_padded_for_onednn(dtype, bias, monkeypatch):
    pad_every_expert(monkeypatch)
    assert_right(*make_inputs(tokens=150, experts=3, bias=bias, dtype=dtype), dtype)


def test_padding_rows_do_not_turn_inf_into_nan(monkeypatch):
    pad_every_expert(monkeypatch)
    x, one = tensor([[1.0]] * 32 + [[torch.inf]]), tensor([[[1.0]]])
    y = expert_mlp(x, torch.zeros_like(x).long(), torch.ones_like(x), one, one, activation="relu", backend="cpu")
    assert torch.equal(y, x)


def test_a_tensor_on_huge_pages_is_an_ordinary_one():
    large = cpu.empty(torch.empty(0), 3, 2**20).fill_(1)
    assert large.sum() == 3 * 2**20
    assert large.untyped_storage().resizable()  # FSDP and Megatron free tensors that way


@each_dtype
@pytest.mark.parametrize("block_rows", [1, 40])
def test_blocks_side_by_side_with_one_that_is_too_large_for_that(dtype, block_rows, monkeypatch):
    monkeypatch.setattr(cpu, "BLOCK_ELEMENTS", 16 * block_rows)
    ids, inputs = make_inputs(tokens=200, experts=40, k=3, dtype=dtype)
    ids[:, 0] = 7
    ids[ids == 11] = -1
    assert_right(ids, inputs, dtype)


def test_padding_leaves_few_row_counts_and_adds_little():
    assert len(set(map(cpu.padded_size, range(1, 4097)))) <= 1024 // 6  # oneDNN's cache, over the six GEMMs
    assert all(rows <= cpu.padded_size(rows) <= rows + max(7, rows // 16) for rows in range(10_000))


def test_threads_give_the_same_bits_every_time_and_in_inference_mode(monkeypatch):
    monkeypatch.setattr(cpu, "BLOCK_ELEMENTS", 1)
    _, inputs = make_inputs(tokens=200, experts=40, k=8)
    ids, dy = randn(200, 40).topk(8).indices, randn(200, 8)
    first, *others = (results(expert_mlp(expert_ids=ids, **inputs, backend="cpu"), inputs, dy) for _ in range(5))
    torch.testing.assert_close(others, [first] * 4, rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(expert_mlp(expert_ids=ids, **inputs, backend="cpu"), first["y"])


def test_tasks_run_at_once_on_one_thread_each_and_finish_in_order():
    all_started, finished = threading.Barrier(3, timeout=60), []

    def work(task):
        all_started.wait()
        return task, torch.get_num_threads()

    cpu_platform.side_by_side(work, finished.append, range(30))
    assert finished == [(task, 1) for task in range(30)]
    assert torch.get_num_threads() == 3


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_in_any_thread_reaches_the_caller(kind):
    def work(task):
        if task == 7:
            raise kind

    with pytest.raises(kind):
        cpu_platform.side_by_side(work, lambda result: None, range(20))


@each_dtype
@pytest.mark.parametrize("ids", [[3, 0, 3], [2, -1, 1]])
@pytest.mark.parametrize("bias", [False, True])
def test_decoding_one_token(dtype, ids, bias):
    _, inputs = make_inputs(tokens=1, hidden=32, k=3, bias=bias, dtype=dtype)
    ids = torch.tensor([ids], device=inputs["x"].device)
    with torch.no_grad():
        y = expert_mlp(expert_ids=ids, **inputs, backend="cpu")
    assert y.dtype == dtype
    assert_near(y, expected(ids, inputs, randn(1, 32))["y"], dtype)
