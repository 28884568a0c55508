"""The stages' ranges, in torch.profiler and as NVTX."""

from unittest.mock import patch

import pytest
import torch
from megatron.core.utils import configure_nvtx_profiling

from tests.megatron_setup import build_gpt, make_config, start
from tests.ranks import run_on
from tests.tensors import randn
from tests.unit_tests.megatron.test_stages import stages
from tests.unit_tests.moe.test_profiling import ranges_in


def _shared_layer(**swap):
    start(2)
    config = make_config(2, num_layers=1, moe_shared_expert_intermediate_size=8, add_bias_linear=False)
    return build_gpt(config, True, **swap).decoder.layers[0].mlp


def _profiled(in_stages, swap):
    layer = _shared_layer(**swap)
    x = randn(4, 2, 16)
    return ranges_in(lambda: list(stages(layer, x)) if in_stages else layer(x))


STAGES = ["shared_expert", "route", "dispatch", "dispatch", "experts", "combine"]


@pytest.mark.parametrize(
    ("in_stages", "swap"),
    [(False, {}), (True, {}), (False, {"dispatcher": "stock"})],
)
def test_each_stage_has_a_range(in_stages, swap):
    assert run_on(2, _profiled, in_stages, swap) == [STAGES] * 2


def _nvtx():
    layer = _shared_layer()
    seen = []
    with patch.multiple(torch.cuda.nvtx, range_push=seen.append, range_pop=lambda: seen.append("end")):
        for is_on in (True, False):
            configure_nvtx_profiling(is_on)
            layer(randn(4, 2, 16))
    return seen


def test_nvtx_ranges_follow_megatrons_switch():
    for seen in run_on(2, _nvtx):
        assert [name for name in seen if name.startswith("moekit.")] == [f"moekit.{stage}" for stage in STAGES]
        assert seen.count("end") * 2 == len(seen)
