"""Work grows with the number of tensors, and no faster. It is counted here, and `make bench-tensors` times it."""

import cProfile
import pstats
from unittest import mock

import pytest

from benchmarks.many_tensors import save_model
from moekit import checkpoint
from moekit.checkpoint.files import safetensors

pytestmark = pytest.mark.any_version


def _calls(folder, experts):
    folder.mkdir()
    save_model(folder / "hf", experts, layers=4)
    commands = {
        "to torch_dist": lambda: checkpoint.convert(folder / "hf", folder / "dist", "torch_dist"),
        "to files": lambda: checkpoint.convert(folder / "dist", folder / "files", "torch", ep=experts // 4),
        "to hf": lambda: checkpoint.convert(folder / "files", folder / "back", "hf"),
        "verify": lambda: checkpoint.verify(folder / "hf", folder / "back"),
    }
    calls = {}
    for name, command in commands.items():
        with cProfile.Profile() as profile:
            assert command()
        calls[name] = pstats.Stats(profile).total_calls
    return calls


def test_each_further_rank_with_its_experts_costs_the_same_calls(tmp_path):
    _calls(tmp_path / "to fill the caches", 24)
    small, middle, large = (_calls(tmp_path / str(experts), experts) for experts in (8, 16, 24))
    for name in small:
        assert large[name] - middle[name] == pytest.approx(middle[name] - small[name], rel=0.02), name


def test_a_files_header_is_parsed_once_and_not_for_each_tensor(tmp_path):
    save_model(tmp_path / "hf", 8, layers=4)
    with mock.patch.object(safetensors, "safe_open", wraps=safetensors.safe_open) as opened:
        checkpoint.convert(tmp_path / "hf", tmp_path / "dist", "torch_dist")
    assert opened.call_count == 1
