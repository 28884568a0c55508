"""Every tile that `moekit tune` may choose. `make test-candidates` runs the whole grid."""

import pytest
import torch

from moekit.cli.bench.workloads import Workload
from moekit.cli.tune.problem import Problem
from moekit.cli.tune.search import Trial
from moekit.kernels.experts.triton import tiles
from moekit.kernels.experts.triton.tiles import all_candidates
from tests.ranks import device
from tests.tensors import poisoned_memory
from tests.unit_tests.kernels.triton.machine_code import ON_REQUEST
from tests.unit_tests.kernels.triton.test_machine_code import CARDS, GEMMS, compile_for, faults

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
RUNNABLE = CARDS if device().type == "cpu" else [tiles.architecture(device())]
TRIALS = dict.fromkeys(
    (dtype, Trial(gemm, tile))
    for dtype in DTYPES
    for architecture in RUNNABLE
    for gemm in tiles.Tiling._fields
    for tile in all_candidates(architecture, DTYPES[dtype], gemm)
)


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_the_defaults_are_candidates(architecture, dtype):
    for load in (1, 32, 1000):
        for gemm, tile in tiles.default_tiling(architecture, dtype, load)._asdict().items():
            assert tile in all_candidates(architecture, dtype, gemm)
            assert isinstance(tile, tiles.Tile)  # Hopper's own are no default until they have passed on a GPU


@pytest.mark.slow
@pytest.mark.candidates
@pytest.mark.parametrize(("dtype", "trial"), TRIALS, ids=str)
def test_a_candidate_matches_its_twin(dtype, trial):
    problem = Problem(Workload("ragged in every tile", 4, 272, 144, 2, 2, dtype), True, device())
    with poisoned_memory():
        problem.check(trial.gemm, trial.tiling)


@pytest.mark.slow
@pytest.mark.candidates
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("architecture", CARDS)
def test_every_candidate_has_sound_machine_code(architecture):
    names = [name for name in ON_REQUEST if "candidates" in name]
    compiled = [each for each in compile_for(architecture, *names) if each["kernel"] in GEMMS | {"_row_gemm"}]
    assert len(compiled) > 30
    assert faults(compiled, architecture) == []
