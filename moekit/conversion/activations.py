"""Activation modules as plain functions, which the fused experts recognise and have kernels for."""

import torch.nn.functional as F
from torch import nn

from moekit.kernels.activations import Elementwise, quick_gelu, squared_relu, tanh_gelu

_BY_CLASS: dict[str, Elementwise] = {
    "SiLU": F.silu,
    "SiLUActivation": F.silu,
    "ReLU": F.relu,
    "ReLUSquaredActivation": squared_relu,
    "GELUActivation": F.gelu,
    "QuickGELUActivation": quick_gelu,
    **dict.fromkeys(("AccurateGELUActivation", "BloomGelu", "GELUTanh", "NewGELUActivation"), tanh_gelu),
}


def plain_activation(activation: Elementwise) -> Elementwise:
    """The function that one of torch's or transformers' modules stands for. Anything else is returned as it is."""
    kind = type(activation)
    if kind is nn.GELU:
        return F.gelu if activation.approximate == "none" else tanh_gelu  # type: ignore[attr-defined]
    is_known = kind.__module__.startswith(("torch.nn.", "transformers."))
    return _BY_CLASS.get(kind.__name__, activation) if is_known else activation
