"""The stand-in for Gluon has to catch planted faults that would hang a GPU or corrupt its results."""

import inspect
import linecache

import pytest
import torch
import triton
from triton.runtime.errors import InterpreterError

from moekit.kernels import checks
from moekit.kernels.comparison import Mismatch, compare
from moekit.kernels.experts.triton.choice import ExpertsCase
from moekit.kernels.experts.triton.hopper import descriptors, gl, pipeline, row_gemms, weight_gradient
from moekit.kernels.experts.triton.tiles import Tiling, hopper_tiling
from tests.tensors import poisoned_memory
from tests.unit_tests.kernels.test_first_use import count_calls

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the kernels are compiled")
MODULES = (descriptors, pipeline, row_gemms, weight_gradient)


def plant(monkeypatch, module, name, old, new):
    original = getattr(module, name)
    source = inspect.getsource(original.fn)
    assert old in source
    source = source.replace(old, new)
    path = f"<{name} with {new!r}>"
    monkeypatch.setitem(linecache.cache, path, (len(source), None, source.splitlines(True), path))
    made = {}
    exec(compile(source, path, "exec"), vars(module), made)
    assert isinstance(made[name], triton.runtime.interpreter.InterpretedFunction)
    for each in MODULES:
        if getattr(each, name, None) is original:
            monkeypatch.setattr(each, name, made[name])


def run(gemm, pingpong=True):
    """Two stages and one program, so that the ring goes round several times at a small size."""
    tiling = Tiling(*(tile._replace(stages=2) for tile in hopper_tiling(pingpong)))
    case = ExpertsCase(torch.bfloat16, 144, 16, backward=gemm not in ("up", "down"), tiling=tiling)
    pair = next(each for each in checks.pairs(case, torch.device("cpu")) if each.name == gemm)
    with poisoned_memory():
        compare(gemm, pair.kernel(), pair.twin(), pair.rounding)


@pytest.fixture(autouse=True)
def _one_program(monkeypatch):
    monkeypatch.setattr(checks, "PROGRAMS", 1)


@pytest.mark.parametrize("gemm", ["up", "down", "down backward", "dW2"])
def test_without_a_fault_nothing_is_found(gemm):
    run(gemm)


FAULTS = {
    "a wrong phase": (pipeline, "next_stage", "& 1) ^ 1", "& 1)", "up", "deadlock"),
    "no wait for a free stage": (pipeline, "next_stage", "gl.wait(ring.empty", "(ring.empty", "up", "in use|too many"),
    "no wait for a full stage": (
        pipeline,
        "_main_loop",
        "gl.wait(ring.full",
        "(ring.full",
        "up",
        "may still write|off by",
    ),
    "a stage freed under its MMA": (pipeline, "_main_loop", "gl.mma_wait(2,", "gl.mma_wait(4,", "up", "in use"),
    "a turn that is never passed": (pipeline, "_main_loop", "gl.arrive(ring.turn", "(ring.turn", "up", "deadlock"),
    "no turns": (pipeline, "multiply", "gl.wait(ring.turn", "(ring.turn", "up", "Hazard|off by"),
    "an arrival for warps that may be behind": (pipeline, "_free", "gl.sync()", "pass", "up", "has not met"),
    "too few arrivals expected": (pipeline, "make_ring", "129", "128", "up", "too many arrivals"),
    "too many bytes expected": (pipeline, "next_stage", ", BYTES)", ", BYTES + 16)", "down", "deadlock"),
    "too few bytes expected": (pipeline, "next_stage", ", BYTES)", ", BYTES - 16)", "down", "more bytes"),
    "a buffer reused under its store": (pipeline, "store_chunk", "COUNT - 1", "COUNT", "up", "in use"),
    "no fence": (pipeline, "publish", "gl.fence()", "pass", "up", "no fence"),
    "no fence after gathers": (pipeline, "_main_loop", "gl.fence()", "pass", "up", "gathered, with no fence"),
    "a turn passed on by a group that is split": (pipeline, "_main_loop", "gl.sync()", "pass", "dW2", "has not met"),
    "no sync before a store": (pipeline, "publish", "gl.sync()", "pass", "up", "no fence and sync"),
    "stores left in flight": (row_gemms, "_multiply_tiles", "gl.tma_store_wait(0)", "pass", "up", "in flight"),
    "Z loaded over a store": (row_gemms, "_fetch_z", "gl.tma_store_wait(0)", "pass", "down backward", "in use"),
    "Z read too soon": (
        row_gemms,
        "_finish_down_backward",
        "gl.wait(z_full",
        "(z_full",
        "down backward",
        "may still write",
    ),
    "a lost count of steps": (weight_gradient, "_multiply_tiles", "step += depth", "step += 1", "dW2", "Hazard|off by"),
    "rows of the next expert": (
        descriptors,
        "row_box",
        "start + count, side, FAR - count",
        "start + 128, side, FAR - 128",
        "down",
        "outside|off by",
    ),
}


@pytest.mark.any_version
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, monkeypatch):
    *change, gemm, message = FAULTS[fault]
    plant(monkeypatch, *change)
    with pytest.raises((InterpreterError, Mismatch), match=message):
        run(gemm)


@pytest.mark.parametrize("pingpong", [True, False])
def test_only_slabs_with_rows_are_multiplied(pingpong, monkeypatch):
    """The experts have 330, 0, 1 and 40 rows, so five tiles have eight slabs. H is three steps deep."""
    mmas = count_calls(monkeypatch, gl, "mma")
    run("up", pingpong)
    assert len(mmas) == 8 * 3
