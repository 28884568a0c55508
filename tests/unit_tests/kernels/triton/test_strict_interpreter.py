"""The other tests lean on these faults being caught."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the kernels are not interpreted")


@triton.jit
def _copy(source, target, read_at, factor, write_step):
    value = tl.load(source + read_at * factor + tl.arange(0, 2), tl.arange(0, 2) < 1)
    tl.store(target + tl.program_id(0) * write_step + tl.arange(0, 2), value)


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ((4, 1, 2), "outside"),
        ((-1, 1, 2), "outside"),
        ((0, 1, 3), "outside"),
        ((2**16, 2**16, 2), "wraps"),
        ((0, 1, 1), "one place"),
    ],
)
def test_faults_are_caught(arguments, fault):
    memory = torch.zeros(32)
    with pytest.raises(Exception, match=fault):
        _copy[(2,)](memory[4:8], memory[16:20], *arguments)


def test_a_masked_load_without_other_is_not_zero():
    target = torch.zeros(2)
    _copy[(1,)](torch.ones(1), target, 0, 1, 2)
    assert target.isnan().tolist() == [False, True]
