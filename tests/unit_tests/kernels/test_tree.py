"""Every form of the tree sum against the tree's definition, bit for bit."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moekit.kernels.permute import tree
from moekit.kernels.permute.permutation import sort_in_torch
from tests.ranks import device
from tests.tensors import poisoned_memory


def in_triton(rows, slot_to_row, group_ends, dtype):
    return tree.sum_tree(*(each.to(device()) for each in (rows, slot_to_row, group_ends)), dtype, "triton").cpu()


each_form = pytest.mark.parametrize("form", [tree.sum_tree_in_torch, tree.sum_tree_in_numpy, in_triton])


def by_definition(values, groups, first, count):
    """`values` [T, k, H] in fp32, over `count` groups from `first`."""
    if count % 2 == 0:
        half = count // 2
        return by_definition(values, groups, first, half) + by_definition(values, groups, first + half, half)
    total = torch.zeros_like(values[:, 0])
    for group in range(first, first + count):
        for slot in (groups == group).any(0).nonzero()[:, 0]:
            total += torch.where(groups[:, slot, None] == group, values[:, slot], 0)
    return total


def summed(form, values, groups, num_groups, dtype=torch.float32):
    row_to_slot, slot_to_row, group_ends = sort_in_torch(groups, num_groups, groups.numel())
    rows = values.masked_fill(groups[..., None] < 0, torch.nan).flatten(0, 1)[row_to_slot]
    with poisoned_memory():
        return form(rows, slot_to_row, group_ends, dtype)


@each_form
@settings(max_examples=15)
@given(
    num_groups=st.sampled_from([1, 3, 8, 24, 128, 160]),
    k=st.sampled_from([1, 2, 5, 8]),
    tokens=st.sampled_from([0, 1, 37]),
    dtypes=st.sampled_from([(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]),
)
def test_the_sum_is_that_of_the_tree(form, num_groups, k, tokens, dtypes):
    groups = torch.randint(-1 - num_groups // 4, num_groups, (tokens, k)).clamp(min=-1)  # which may repeat
    values = (torch.randn(tokens, k, 19) * torch.randint(-12, 12, (tokens, k, 19)).exp2()).to(dtypes[0])
    expected = by_definition(values.float(), groups, 0, num_groups).to(dtypes[1])
    torch.testing.assert_close(summed(form, values, groups, num_groups, dtypes[1]), expected, rtol=0, atol=0)


@each_form
def test_worked_values(form):
    groups = torch.tensor([[3, 0, 2], [0, 1, 2], [0, 3, -1], [-1, -1, -1], [1, 2, 0], [1, 2, 0]])
    large = 2.0**24  # to which 1 adds nothing
    values = [[1, large, 1], [large, 1, 1], [-0.0, -0.0, 5], [5, 5, 5], [1, torch.inf, 1], [1, torch.nan, 1]]
    found = summed(form, torch.tensor(values)[..., None], groups, 4)[:, 0]
    assert found[:5].tolist() == [large + 2, large, 0, 0, torch.inf]
    assert not found[:5].signbit().any()
    assert found[5].isnan()


def test_the_cpu_form_works_in_blocks():
    groups = torch.randint(-4, 24, (300, 6)).clamp(min=-1)
    values = torch.randn(300, 6, 1900)
    assert values.numel() > 3 * tree._BLOCK_ELEMENTS
    assert torch.equal(summed(tree.sum_tree_in_numpy, values, groups, 24), by_definition(values, groups, 0, 24))
