import pytest
import torch

from moekit.kernels.permutation import count_slots, sort_slots, sum_rows
from moekit.kernels.permutation_ops import permute, unpermute
from tests.tensors import randn, tensor


def test_worked_example():
    groups = tensor([[1, 0], [1, -1]])
    permutation = sort_slots(groups, 3, 4)
    assert permutation.row_to_slot.tolist() == [1, 0, 2, 3]
    assert permutation.row_to_token().tolist() == [0, 0, 1, 1]
    assert permutation.group_ends.tolist() == [1, 3, 3]
    assert permutation.group_sizes().tolist() == count_slots(groups, 3).tolist() == [1, 2, 0]
    assert permutation.slot_to_row.tolist() == sort_slots(groups, 3, 3).slot_to_row.tolist() == [[1, 0], [2, -1]]


def test_unused_rows_are_never_read():
    rows = tensor([[1.0], [2.0], [4.0], [torch.nan]])
    assert sum_rows(rows, tensor([[1, 0], [2, -1], [-1, -1]])).tolist() == [[3], [4], [0]]


@pytest.mark.parametrize(("dtype", "large"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_rows_are_summed_in_fp32(dtype, large):
    rows = tensor([[large] * 3, [1] * 3], dtype=dtype)  # in its own dtype, large + 1 rounds back to large
    assert sum_rows(rows, tensor([[0, 1, 1, 1, 1]])).tolist() == [[large + 4] * 3]


def test_each_direction_is_the_others_gradient():
    permutation = sort_slots(tensor([[1, 0], [1, -1], [-1, -1]]), 2, 3)
    maps = permutation.row_to_token(), permutation.slot_to_row, "auto"
    for function in (permute, unpermute):
        assert torch.autograd.gradcheck(function, (randn(3, 2, dtype=torch.float64, grad=True), *maps))
