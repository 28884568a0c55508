"""`moe_single_grouped_weight` and `moe_single_grouped_bias`: one parameter for all of a rank's experts.

Transformer Engine makes it a `GroupedTensor`, which has no memory of its own and refuses to be indexed. Its values
are in `rowwise_data`, which Megatron's DDP moves into its own buffer.
"""

from typing import Any

import torch
from torch import Tensor

from moekit.kernels.main_grad import stand_for


def as_plain(parameter: Any) -> Tensor:
    """[E, ...], on the parameter's memory. Its gradient goes to the parameter, or to that one's `main_grad`."""
    if not hasattr(parameter, "rowwise_data"):
        return parameter
    if parameter.rowwise_data is None or parameter.rowwise_data.dtype != parameter.dtype:
        raise ValueError("moekit's experts cannot read a quantised grouped weight. Pass experts='stock'.")
    return stand_for(parameter, _Values.apply(parameter))


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Any) -> Tensor:
        return parameter.rowwise_data.view(parameter.shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
