"""What the compiler makes of every shipped configuration, for each architecture."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moekit.kernels.experts.triton.tiles import Tiling
from tests.unit_tests.kernels.triton.machine_code import CONFIGURATIONS, HOPPER, TOKEN_COUNTS

# The most shared memory that a block may have, and the tensor cores' newest instruction.
CARDS = {80: (163 * 1024, "HMMA"), 89: (99 * 1024, "HMMA"), 90: (227 * 1024, "HGMMA"), 100: (227 * 1024, "UTCHMMA")}
GEMMS = {"_up", "_project", "_down_backward", "_weight_gradient", "_multiply"}
ASSERTING = {"_place", "_count_by_owner", "_distinct_owners"}
OTHERS = ASSERTING | {"_route", "_add_up", "_route_backward", "_add_to_totals", "_count", "_plan_tiles", "_sum_rows"}
OTHERS |= {"_sum_parts", "_add_parts", "_bias_gradient", "_split_routes", "_quantise_rows", "_restore_rows"}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def run_compiling(module, *arguments):
    """In another process, because a process either interprets its kernels or compiles them.

    Triton's own cache, which it keys by source and version, makes a second run quick.
    """
    command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[4], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def compile_for(architecture, *names):
    return run_compiling("machine_code", str(architecture), *names)


def faults(compiled, architecture):
    return [(fault, each) for each in compiled for fault, found in _faults(each, architecture).items() if found]


def _faults(kernel, architecture):
    most_shared, instruction = CARDS[architecture]
    found = {
        "spills registers": kernel["spilled"],
        "has too much shared memory": kernel["shared"] > most_shared,
        "has atomics": kernel["atomics"],
        "has lost or gained an assert": kernel["asserts"] != (kernel["kernel"] in ASSERTING),
        "was compiled for a new token count": kernel["tokens"] != TOKEN_COUNTS[0],
    }
    if "pingpong" in kernel:
        return found | {
            "is not on the tensor cores": kernel["tensor_cores"] != ["HGMMA"],
            "waits for each MMA": kernel["serialised"],
            "does not move registers to the groups that multiply": not kernel["sets_registers"],
            "has no TMA loads": not kernel["tma_loads"],
            "does not gather asynchronously": kernel["pipelined_loads"] == (kernel["gemm"] in ("down", "dx")),
            "has no TMA stores": not kernel["tma_stores"],
            "has other stores than those of ds": kernel["plain_stores"] != (kernel["gemm"] == "down_backward"),
            "adds where it should store": kernel["tma_adds"] != kernel.get("accumulate", False),
        }
    if kernel["kernel"] not in GEMMS:
        return found
    if kernel["rows"] < 64:  # the newer instructions take 64 rows
        instruction = "HMMA"
    two_per_sm = kernel["maxnreg"] == 128
    return found | {
        "is not on the tensor cores": instruction not in kernel["tensor_cores"],
        "has no pipelined loads": not kernel["pipelined_loads"] and not kernel["configuration"].startswith("unaligned"),
        # The driver keeps 1 KiB for each block, and an SM has 1 KiB more than one block may take.
        "does not fit an SM twice": two_per_sm and 2 * (kernel["shared"] + 1024) > most_shared + 1024,
    }


@pytest.mark.parametrize(
    "architecture", [90, *(pytest.param(each, marks=pytest.mark.candidates) for each in (80, 89, 100))]
)
def test_every_kernel_compiles_to_sound_machine_code(architecture):
    compiled = compile_for(architecture)
    assert {each["kernel"] for each in compiled} == GEMMS | OTHERS
    assert any(each.get("levels") for each in compiled)  # the sum in a tree
    assert {each["configuration"] for each in compiled} == set(CONFIGURATIONS)
    assert faults(compiled, architecture) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", [80, 89, 100])
def test_each_kernel_compiles_for_the_other_architectures_with_their_own_tiles(architecture):
    compiled = compile_for(architecture, "bf16", "fp16, Megatron", "groups", "dense", "bookkeeping")
    assert {each["kernel"] for each in compiled} == GEMMS | OTHERS
    assert any(each.get("levels") for each in compiled)  # the sum in a tree
    assert faults(compiled, architecture) == []


def test_candidates_compile_in_parallel():
    compiled = [each for each in compile_for(90, "in parallel") if "gemm" in each]
    assert [each["gemm"] for each in compiled] == ["up", "down", "dx"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.candidates] * (index > 1)) for index, name in enumerate(HOPPER)]
)
def test_hoppers_kernels_compile_to_sound_machine_code(name):
    compiled = compile_for(90, name)
    assert {each.get("gemm") for each in compiled} == {None, *Tiling._fields}
    assert faults(compiled, 90) == []


def test_a_cached_launch_reaches_the_driver_as_tritons_own_would():
    assert run_compiling("cached_launches") == [3 * (2 * 3 * 2 + 9)]  # each GEMM has a plan
