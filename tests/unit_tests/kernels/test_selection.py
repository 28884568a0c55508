import pytest
import torch

from moekit.kernels.route.routing import top_k
from tests.tensors import tensor

INF = torch.inf
NAN = torch.nan


@pytest.mark.parametrize("tokens", [1, 500], ids=["sorted", "one by one"])
@pytest.mark.parametrize(
    ("scores", "ids"),
    [
        ([1, 3, 2, 4], [3, 1, 2]),
        ([2, 5, 2, 5], [1, 3, 0]),
        ([0.0, -0.0, 0.0, -0.0], [0, 1, 2]),
        ([1, NAN, INF, NAN], [1, 3, 2]),
        ([-INF, -INF, 7, -INF], [2, 0, 1]),
    ],
    ids=["plain", "ties", "zeros", "NaN", "-inf"],
)
def test_best_first_with_ties_to_the_lower_id_and_no_expert_twice(scores, ids, tokens):
    scores = tensor([scores] * tokens).float()
    before = scores.clone()
    assert top_k(scores, 3).tolist() == [ids] * tokens
    torch.testing.assert_close(scores, before, equal_nan=True)
