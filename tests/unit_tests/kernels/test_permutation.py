import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moekit.kernels.permute.permutation import (
    count_slots,
    join_permutations,
    permute,
    sort_in_numpy,
    sort_in_torch,
    sum_rows_in_numpy,
    sum_rows_in_torch,
    unpermute,
)
from tests.tensors import randn, tensor

each_form = pytest.mark.parametrize("form", [sum_rows_in_torch, sum_rows_in_numpy], ids=["torch", "numpy"])


def test_worked_example():
    groups = tensor([[1, 0], [1, -1]])
    permutation = sort_in_torch(groups, 3, 4)
    assert permutation.row_to_slot.tolist() == [1, 0, 2, 3]
    assert permutation.row_to_token().tolist() == [0, 0, 1, 1]
    assert permutation.group_ends.tolist() == [1, 3, 3]
    assert permutation.group_sizes().tolist() == count_slots(groups, 3).tolist() == [1, 2, 0]
    assert permutation.slot_to_row.tolist() == sort_in_torch(groups, 3, 3).slot_to_row.tolist() == [[1, 0], [2, -1]]


@pytest.mark.parametrize("tokens", [0, 1, 300])
@pytest.mark.parametrize("num_groups", [1, 255, 256, 65_536])  # NumPy sorts keys of 8, 16 or 32 bits
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_numpy_sorts_and_sums_as_torch_does(tokens, num_groups, dtype):
    groups = torch.randint(-1, num_groups, (3, tokens), dtype=dtype).T
    groups[::2, 0] = -1
    groups[::3, 1] = num_groups - 1
    used = int((groups >= 0).sum())
    for num_rows in (used, groups.numel()):
        expected = sort_in_torch(groups, num_groups, num_rows)
        torch.testing.assert_close(sort_in_numpy(groups, num_groups, num_rows), expected)
    rows = torch.randn(used, 10)[:, ::2]
    assert torch.equal(*(form(rows, expected.slot_to_row) for form in (sum_rows_in_numpy, sum_rows_in_torch)))


@each_form
def test_unused_rows_are_never_read(form):
    rows = torch.tensor([[1.0], [2.0], [4.0], [torch.nan]])
    assert form(rows, torch.tensor([[1, 0], [2, -1], [-1, -1]])).tolist() == [[3], [4], [0]]


@each_form
@pytest.mark.parametrize(("dtype", "large"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_rows_are_summed_in_fp32(form, dtype, large):
    rows = torch.tensor([[large] * 3, [1] * 3], dtype=dtype)  # in its own dtype, large + 1 rounds back to large
    assert form(rows, torch.tensor([[0, 1, 1, 1, 1]])).tolist() == [[large + 4] * 3]


def test_each_direction_is_the_others_gradient():
    permutation = sort_in_torch(tensor([[1, 0], [1, -1], [-1, -1]]), 2, 3)
    maps = permutation.row_to_token(), permutation.slot_to_row, "auto"
    for function in (permute, unpermute):
        assert torch.autograd.gradcheck(function, (randn(3, 2, dtype=torch.float64, grad=True), *maps))


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 3)), min_size=2, max_size=4), st.integers(0, 99))
def test_joined_permutations_are_that_of_all_their_tokens(shapes, seed):
    torch.manual_seed(seed)
    groups = [torch.randint(-1, 3, (count, 2)) for count, _ in shapes]
    rows = [min(int((each >= 0).sum()) + spare, each.numel()) for each, (_, spare) in zip(groups, shapes, strict=True)]
    parts = [sort_in_torch(each, 3, count) for each, count in zip(groups, rows, strict=True)]
    actual, new_rows = join_permutations(parts)
    expected = sort_in_torch(torch.cat(groups), 3, sum(rows))
    used = int(expected.group_ends[-1])
    assert actual.row_to_slot[:used].tolist() == expected.row_to_slot[:used].tolist()
    assert [each.tolist() for each in actual[1:]] == [each.tolist() for each in expected[1:]]
    assert sorted(new_rows.tolist()) == list(range(sum(rows)))
