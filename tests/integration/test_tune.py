"""`moekit tune`, on the GPU if there is one and otherwise in Triton's interpreter."""

import re
import subprocess

import pytest
import torch

from moekit import expert_mlp
from moekit.kernels.experts.triton import passes, tuned
from tests.integration.commands import ENVIRONMENT, MOEKIT
from tests.integration.forked import run_moekit
from tests.tensors import assert_near, randn
from tests.unit_tests.kernels.definition import expected, make_inputs, results
from tests.unit_tests.kernels.test_first_use import count_calls
from tests.unit_tests.kernels.triton.test_tuned import file  # noqa: F401

pytestmark = pytest.mark.any_version

# The fewest tiles for which only the tall ones are tried, since each takes its time in the interpreter.
SHAPE = ["-T", "125", "-H", "16", "-F", "16", "-E", "2", "-k", "2", "--ep", "2"]
INTERPRET = {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}


@pytest.mark.slow
def test_it_prints_before_and_after_and_training_uses_what_it_stores(monkeypatch):
    environment = ENVIRONMENT | INTERPRET | {"MOEKIT_TILES": str(tuned.path())}
    done = subprocess.run([*MOEKIT, "tune", *SHAPE], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Hopper ping-pong: " in done.stdout or torch.cuda.is_available()
    assert "rejected" not in done.stdout
    before, after = map(float, re.search(r"^all +([\d.]+) +([\d.]+)", done.stdout, re.MULTILINE).groups())
    assert 0 < after <= before
    ((key, entry),) = tuned.read(tuned.path()).items()
    assert key[2:] == ("bfloat16", 16, 16, True, 250)

    plans = count_calls(monkeypatch, passes, "plan_tiles")
    ids, inputs = make_inputs(200, 16, 16, experts=2, dtype=torch.bfloat16)
    dy = randn(200, 16, dtype=torch.bfloat16)
    actual = results(expert_mlp(expert_ids=ids, **inputs, backend="triton"), inputs, dy)
    assert_near(actual, expected(ids, inputs, dy), torch.bfloat16)
    assert [used for _, used in plans] == [entry.fastest]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a preset"),
        (["mixtrel"], "no preset 'mixtrel'"),
        (["mixtral", "--minutes", "0"], "--minutes is 0"),
        (["mixtral", "-H", "1000"], "multiples of 16"),
        (["mixtral", "--ep", "3"], "--ep 3 does not divide"),
        (["mixtral", "-k", "0"], "--top-k is 0"),
        (["mixtral", "-E", "80000"], "needs at least"),
        ([*SHAPE, "--minutes", "0.001"], "Time ran out"),
    ],
)
def test_bad_input_gets_one_line_and_stores_nothing(arguments, message):
    status, _, err = run_moekit("tune", *arguments, environment=INTERPRET | {"MOEKIT_TILES": str(tuned.path())})
    assert (status, len(err.splitlines())) == (1, 1)
    assert message in err
    assert not tuned.path().exists()
