"""Three kinds of parallelism at once."""

import pytest

from tests.unit_tests.sharding.models import assert_matches

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_converted_bloom(sequence_parallel):
    sizes, model = {"pp": 2, "ep": 2, "tp": 2}, {"moefy": {}}
    assert_matches(sizes, "BloomForCausalLM", 2, model=model, sequence_parallel=sequence_parallel)


def test_qwen3_moe_with_fsdp():
    assert_matches({"dp": 2, "ep": 2, "tp": 2}, "Qwen3MoeForCausalLM", 2)
