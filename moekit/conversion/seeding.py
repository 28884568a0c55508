"""Experts' and routers' first weights, chosen so that the MoE layer computes what the dense MLP did.

With granularity G the MLP's width is cut into G slices, and expert e is slice `e % G` of copy `e // G`. The slices of a
copy start with one router row, so a token picks whole copies, and each slice gets 1/G of its copy's weight. The second
matrix is multiplied by G to make up for that. This is the "virtual group" start of He et al. (arXiv 2410.07524).
"""

from typing import NamedTuple

from torch import Tensor

from moekit.conversion.recipe import Recipe


class MLPWeights(NamedTuple):
    weight1: Tensor  # [2F, H], gate rows then up rows; [F, H] without a gate
    weight2: Tensor  # [H, F]
    bias1: Tensor | None = None
    bias2: Tensor | None = None


def expert_from(dense: MLPWeights, expert: int, granularity: int) -> MLPWeights:
    """The weights of the expert with this global id. They may be views of the dense ones."""
    halves = len(dense.weight1) // dense.weight2.shape[1]

    def rows(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (halves, granularity, -1))[:, expert % granularity].flatten(0, 1)

    columns = dense.weight2.chunk(granularity, dim=1)[expert % granularity]
    weight2 = columns * granularity if granularity > 1 else columns
    return MLPWeights(rows(dense.weight1), weight2, None if dense.bias1 is None else rows(dense.bias1), dense.bias2)


def router_rows(drawn: Tensor, recipe: Recipe) -> Tensor:
    """`drawn` [E, H], with one row for all slices of a copy if top-k has room for whole copies."""
    size = recipe.granularity
    return drawn if recipe.k % size else drawn[::size].repeat_interleave(size, dim=0)
