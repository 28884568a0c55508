"""What `backend="auto"` does on a GPU. Without one, CPU tensors and the interpreter stand in."""

import errno
import time
import warnings
from types import SimpleNamespace

import pytest
import torch

from moekit.kernels import backends, checks, eager
from moekit.kernels.experts import grouped_mm
from moekit.kernels.experts.triton import passes, up
from moekit.kernels.experts.triton.choice import ExpertsCase
from moekit.kernels.permute.fp8 import quantise_rows
from moekit.kernels.permute.permutation import permute
from tests.tensors import assert_near, randn, tensor
from tests.unit_tests.moe.test_layer import make_layer, run


@pytest.fixture(autouse=True)
def _new_device(monkeypatch):
    monkeypatch.setattr(backends, "on_gpu", lambda device: True)
    backends.forget_choices()
    yield
    backends.forget_choices()


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *arguments, **named: calls.append(arguments) or function(*arguments, **named)
    )
    return calls


def random_states():
    return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]


def test_kernels_are_checked_once_and_then_used(monkeypatch):
    checked, used = count_calls(monkeypatch, checks, "check"), count_calls(monkeypatch, passes, "backward")
    layer, plain, x = make_layer(), make_layer(moe_grouped_gemm=False, backend="cpu"), randn(9, 10)
    before = random_states()
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", module="triton")
        assert_near(run(layer, x), run(plain, x))
        run(layer, x[:5])
    kinds = [type(case).__name__.removesuffix("Case") for case, _ in checked]
    assert kinds == ["Routing", "Totals", "Sorting", "Experts", "Experts"]
    assert len(used) == 2
    torch.testing.assert_close(random_states(), before, rtol=0, atol=0)


def test_a_choice_is_made_again_only_for_another_kind_of_call(monkeypatch):
    layer, x = make_layer(), randn(9, 10)
    run(layer, x)
    asked, checked = count_calls(monkeypatch, backends, "may_use_triton"), count_calls(monkeypatch, checks, "check")
    run(layer, x)
    assert not asked
    with torch.no_grad():
        layer(x)
    assert [case.keep_z for case, _ in checked if isinstance(case, ExpertsCase)] == [False]
    layer.half()(x.half())
    assert checked[-1][0].dtype == torch.float16


def test_two_kernels_whose_cases_hold_the_same_numbers_are_both_checked(monkeypatch):
    checked, x, index = count_calls(monkeypatch, checks, "check"), randn(3, 16), tensor([2, 0, 1]).int()
    permute(x, index, index[:, None], "auto")
    quantise_rows(x, index, "auto")
    assert [type(case).__name__ for case, _ in checked] == ["RowsCase", "Fp8Case"]


def miscompiled(*arguments):
    z, scaled = up.up(*arguments)
    scaled[-1] *= 2
    return z, scaled


def does_not_compile(*arguments):
    raise RuntimeError("ptxas fatal")


@pytest.mark.parametrize(
    ("kernel", "reason"), [(miscompiled, "result 1 of up is off"), (does_not_compile, "ptxas fatal")]
)
def test_a_faulty_kernel_costs_one_warning(kernel, reason, monkeypatch):
    for module in (checks, passes):
        monkeypatch.setattr(module, "up", kernel)
    used, layer, x = count_calls(monkeypatch, grouped_mm, "backward"), make_layer(), randn(9, 10)
    with pytest.warns(UserWarning, match=f"grouped_mm.*{reason}.*moekit doctor") as caught:
        results = [run(layer, x) for _ in range(2)]
    assert sum("moekit" in str(each.message) for each in caught) == 1
    assert len(used) == 2
    assert_near(results[0], run(make_layer(moe_grouped_gemm=False), x))


def test_an_error_of_the_disk_costs_one_warning_and_is_tried_again_later(monkeypatch):
    def disk_is_full(case, device):
        tries.append(case)
        raise OSError(errno.ENOSPC, "No space left on device")

    tries = []
    used, layer, x = count_calls(monkeypatch, passes, "forward"), make_layer(), randn(9, 10)
    with monkeypatch.context() as full, pytest.warns(UserWarning, match="No space left") as caught:  # noqa: PT031
        full.setattr(checks, "check", disk_is_full)
        outputs = [layer(x), layer(x)]
    assert (len(caught), len(used), len(tries)) == (1, 0, len(set(tries)))
    a_minute_on = time.monotonic() + 61
    monkeypatch.setattr(backends, "time", SimpleNamespace(monotonic=lambda: a_minute_on))
    assert_near(layer(x), outputs[1])
    assert len(used) == 1


def test_a_graph_capture_puts_the_check_off(monkeypatch):
    checked, layer, x = count_calls(monkeypatch, checks, "check"), make_layer(), randn(3, 10)
    with monkeypatch.context() as capture, pytest.warns(UserWarning, match="capture"):  # noqa: PT031
        capture.setattr(eager, "is_capturing", lambda device: True)
        layer(x)
    assert not checked
    layer(x)
    assert len(checked) == 4


def test_triton_by_name_is_refused_where_it_cannot_run():
    x = torch.empty(1, 1, device="meta")
    with pytest.raises(ValueError, match=r"backend='triton' .* Use backend='auto'"):
        backends.may_use_triton("triton", x.device)
    with pytest.raises(ValueError, match="backend='triton' has no float64"):
        make_layer(backend="triton").double()(randn(1, 10, dtype=torch.float64))
