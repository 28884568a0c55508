"""The kinds of dense MLP and of activation that `moefy` knows, and how to teach it another."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from moekit.kernels.experts.activations import Elementwise, quick_gelu, squared_relu, tanh_gelu

_ACTIVATIONS: dict[str, Elementwise] = {
    "SiLU": F.silu,
    "SiLUActivation": F.silu,
    "ReLU": F.relu,
    "ReLUSquaredActivation": squared_relu,
    "GELUActivation": F.gelu,
    "QuickGELUActivation": quick_gelu,
    **dict.fromkeys(("AccurateGELUActivation", "BloomGelu", "GELUTanh", "NewGELUActivation"), tanh_gelu),
}


class DenseMLP(NamedTuple):
    """`down(activation(up(x)))`, or `down(activation(gate(x)) * up(x))`. Each is a `Linear` or a `Conv1D`."""

    up: nn.Module
    down: nn.Module
    activation: Elementwise
    gate: nn.Module | None = None
    dropout: float = 0.0  # on the output
    # The submodule that the MoE layer replaces, if not the whole module. A `down` outside it becomes an identity.
    within: nn.Module | None = None


Describe = Callable[[Any], DenseMLP]

_REGISTERED: dict[type, Describe] = {}

# By name, so that transformers need not be installed.
_OF_TRANSFORMERS: dict[str, Describe] = {
    **dict.fromkeys(
        ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "Qwen3_5MLP"),
        lambda mlp: DenseMLP(mlp.up_proj, mlp.down_proj, mlp.act_fn, gate=mlp.gate_proj),
    ),
    "GPT2MLP": lambda mlp: DenseMLP(mlp.c_fc, mlp.c_proj, mlp.act, dropout=mlp.dropout.p),
    "BloomMLP": lambda mlp: DenseMLP(mlp.dense_h_to_4h, mlp.dense_4h_to_h, mlp.gelu_impl, dropout=mlp.hidden_dropout),
    "BertLayer": lambda layer: DenseMLP(
        layer.intermediate.dense, layer.output.dense, layer.intermediate.intermediate_act_fn, within=layer.intermediate
    ),
    "T5DenseActDense": lambda mlp: DenseMLP(mlp.wi, mlp.wo, mlp.act),
    "T5DenseGatedActDense": lambda mlp: DenseMLP(mlp.wi_1, mlp.wo, mlp.act, gate=mlp.wi_0),
}


def register_mlp(mlp_class: type[nn.Module], describe: Describe) -> None:
    """Have `moefy` convert instances of `mlp_class` and its subclasses. `describe(mlp)` returns a `DenseMLP`."""
    if not (isinstance(mlp_class, type) and issubclass(mlp_class, nn.Module) and callable(describe)):
        raise ValueError(f"register_mlp takes a module's class and a function, not {mlp_class!r} and {describe!r}.")
    _REGISTERED[mlp_class] = describe


def describer_of(module: nn.Module) -> Describe | None:
    for kind in type(module).__mro__:
        if kind in _REGISTERED:
            return _REGISTERED[kind]
        if kind.__name__ in _OF_TRANSFORMERS and kind.__module__.startswith("transformers."):
            return _OF_TRANSFORMERS[kind.__name__]
    return None


def plain_activation(activation: Elementwise) -> Elementwise:
    """The function that one of torch's or transformers' modules stands for. Anything else is returned as it is.

    The fused experts recognise such functions, and have kernels for them.
    """
    kind = type(activation)
    if kind is nn.GELU:
        return F.gelu if activation.approximate == "none" else tanh_gelu  # type: ignore[attr-defined]
    is_known = kind.__module__.startswith(("torch.nn.", "transformers."))
    return _ACTIVATIONS.get(kind.__name__, activation) if is_known else activation
