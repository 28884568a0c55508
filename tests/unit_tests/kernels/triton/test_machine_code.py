"""What the compiler makes of every shipped configuration, for each architecture."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.unit_tests.kernels.triton.machine_code import CONFIGURATIONS, TOKEN_COUNTS

# The most shared memory that a block may have, and the tensor cores' newest instruction.
CARDS = {80: (163 * 1024, "HMMA"), 89: (99 * 1024, "HMMA"), 90: (227 * 1024, "HGMMA"), 100: (227 * 1024, "UTCHMMA")}
GEMMS = {"_up", "_project", "_down_backward", "_weight_gradient"}
OTHERS = {"_route", "_route_backward", "_count", "_place", "_plan_tiles", "_sum_rows", "_bias_gradient"}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.parametrize("architecture", CARDS)]


@pytest.fixture(scope="module")
def compiled():
    """In other processes, because a process either interprets its kernels or compiles them.

    Triton's own cache, which it keys by source and version, makes a second run quick.
    """
    environment = os.environ | {"TRITON_INTERPRET": "0"}

    def compile_for(architecture):
        command = [sys.executable, "-m", "tests.unit_tests.kernels.triton.machine_code", str(architecture)]
        done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[4], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(CARDS, pool.map(compile_for, CARDS), strict=True))


def test_everything_compiles(compiled, architecture):
    assert {each["kernel"] for each in compiled[architecture]} == GEMMS | OTHERS
    assert {each["configuration"] for each in compiled[architecture]} == set(CONFIGURATIONS)


def test_gemms_use_tensor_cores(compiled, architecture):
    instruction = CARDS[architecture][1]
    assert [
        each for each in compiled[architecture] if each["kernel"] in GEMMS and instruction not in each["tensor_cores"]
    ] == []


def test_gemms_pipeline_their_loads_where_sizes_are_multiples_of_16(compiled, architecture):
    aligned = [each for each in compiled[architecture] if not each["configuration"].startswith("unaligned")]
    assert [each for each in aligned if each["kernel"] in GEMMS and not each["pipelined_loads"]] == []


def test_registers_and_shared_memory_suffice(compiled, architecture):
    assert [each for each in compiled[architecture] if each["spilled"] or each["shared"] > CARDS[architecture][0]] == []


def test_no_atomics(compiled, architecture):
    assert [each for each in compiled[architecture] if each["atomics"]] == []


def test_a_new_token_count_compiles_nothing(compiled, architecture):
    assert [each for each in compiled[architecture] if each["tokens"] != TOKEN_COUNTS[0]] == []
