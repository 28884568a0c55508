"""Dense MLPs: the kinds that `moefy` knows, finding them in a model, and checking them against their descriptions."""

import inspect
import warnings
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.conversion.converted import ConvertedMLP
from moekit.conversion.recipe import MLPWeights
from moekit.kernels.experts.activations import Elementwise, quick_gelu, squared_relu, tanh_gelu
from moekit.transformers_internals import OFFLOAD_HOOK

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


class Site:
    """A dense MLP, and the places where a model has it: more than one if its layers share their weights."""

    def __init__(self, model: nn.Module, index: int, paths: list[str]) -> None:
        self.model = model
        self.index = index
        owner = model.get_submodule(paths[0])
        self.dense = dense = describer_of(owner)(owner)  # type: ignore[misc]
        if not isinstance(dense, DenseMLP):
            raise ValueError(f"The function registered for {type(owner).__name__} must return a moekit.DenseMLP.")
        self.replaced = owner if dense.within is None else dense.within
        self.paths = _paths_of(self.replaced, model)
        self.down_paths = _paths_of(dense.down, model)
        self.name = self.paths[0]
        self._down_is_outside = dense.down not in self.replaced.modules()
        if not self.name:
            raise ValueError("The model is itself an MLP, so it cannot be changed in place. Wrap it in nn.Sequential.")
        if getattr(owner, "chunk_size_feed_forward", 0):
            raise ValueError(
                f"{paths[0]} has chunk_size_feed_forward, which would split the balance loss. Set it to 0."
            )
        self._linears: list[Any] = [each for each in (dense.gate, dense.up, dense.down) if each is not None]
        for linear in self._linears:
            _check_linear(linear, self.name)
        self.device = _matrix(dense.up).device
        self.hidden, self.width = _matrix(dense.down).shape

    def config_fields(self) -> dict[str, Any]:
        """What an MoE layer takes over from this MLP. In fp16, T5 keeps `down` in fp32, so the widest dtype counts."""
        return {
            "hidden_size": self.hidden,
            "ffn_hidden_size": self.width,
            "gated_linear_unit": self.dense.gate is not None,
            "activation_func": plain_activation(self.dense.activation),
            "add_bias_linear": any(linear.bias is not None for linear in self._linears),
            "params_dtype": reduce(torch.promote_types, (linear.weight.dtype for linear in self._linears)),
        }

    @torch.no_grad()
    def weights(self) -> MLPWeights:
        fields = self.config_fields()
        *first, second = matrices = [_matrix(linear).to(fields["params_dtype"]) for linear in self._linears]
        if any(matrix.shape != (self.width, self.hidden) for matrix in first):
            shapes = [list(matrix.shape) for matrix in matrices]
            raise ValueError(f"{self.name} must map H to F and back to H, but its matrices are {shapes}.")
        if not fields["add_bias_linear"]:
            return MLPWeights(torch.cat(first), second)
        *bias1, bias2 = (
            matrix.new_zeros(len(matrix)) if linear.bias is None else linear.bias.to(matrix.dtype)
            for linear, matrix in zip(self._linears, matrices, strict=True)
        )
        return MLPWeights(torch.cat(first), second, torch.cat(bias1), bias2)

    def check(self) -> None:
        """Raise if experts with these weights would leave out anything that the module does."""
        described = {parameter for linear in self._linears for parameter in linear.parameters()}
        if lost := [name for name, each in self.replaced.named_parameters() if each not in described]:
            raise ValueError(f"{self.name} has parameters that experts have no place for: {', '.join(lost)}.")
        if self.device.type != "meta":
            self._compare_outputs()
        if not self.dense.dropout and any(isinstance(each, nn.Dropout) and each.p for each in self.replaced.modules()):
            kind = type(self.replaced).__name__  # attributed to this line, so that Python shows it once
            warnings.warn(f"Experts have no dropout between their two matrices, as {kind} had.", stacklevel=1)

    def install(self, layer: nn.Module) -> None:
        for path in self.paths:
            self.model.set_submodule(path, layer)
        for path in self.down_paths if self._down_is_outside else ():
            self.model.set_submodule(path, nn.Identity())

    @torch.no_grad()
    def _compare_outputs(self) -> None:
        weight1, weight2, bias1, bias2 = self.weights()
        module = self.replaced
        generator = torch.Generator().manual_seed(0)
        modes = {each: each.training for each in module.modules()}
        x = torch.randn(1, 4, self.hidden, generator=generator, device="cpu").to(_matrix(self.dense.up))
        parameters = list(inspect.signature(module.forward).parameters)
        arguments = (x, torch.zeros_like(x)) if parameters[1:2] == ["residual"] else (x,)
        try:
            actual = module.eval().forward(*(each.clone() for each in arguments))
        except TypeError as error:
            raise ValueError(f"{self.name} must take `(x)` or `(x, residual)`: {error}.") from error
        finally:
            for each, training in modes.items():
                each.training = training
        actual = self.dense.down(actual) if self._down_is_outside else actual

        z = F.linear(x.to(weight1.dtype), weight1, bias1)
        opened = plain_activation(self.dense.activation)(z[..., : self.width].clone())
        expected = F.linear(opened if self.dense.gate is None else opened * z[..., self.width :], weight2, bias2)
        has_16_bits = x.element_size() == 2 or torch.is_autocast_enabled(x.device.type)
        rounding = (5e-2 if has_16_bits else 5e-3) * expected.norm()
        if not isinstance(actual, Tensor) or actual.shape != x.shape or (actual - expected).norm() > rounding:
            raise ValueError(
                f"{self.name} ({type(module).__name__}) does not compute what its DenseMLP says. "
                "Check the activation, and which matrix is `gate` and which is `up`."
            )


def find_mlps(model: nn.Module) -> list[list[str]]:
    """The paths of each MLP, dense or converted, in the model's order. A layer's index is its place in this list."""
    found: dict[nn.Module, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        holds_converted = any(isinstance(each, ConvertedMLP) for each in module.modules())  # as a BERT layer may
        if isinstance(module, ConvertedMLP) or (describer_of(module) and not holds_converted):
            found.setdefault(module, []).append(path)
    return list(found.values())


def _paths_of(module: nn.Module, model: nn.Module) -> list[str]:
    paths = [path for path, each in model.named_modules(remove_duplicate=False) if each is module]
    if not paths:
        raise ValueError(f"A DenseMLP must be made of the model's own modules, but has {module!r}.")
    return paths


def _is_conv1d(linear: nn.Module) -> bool:
    return type(linear).__name__ == "Conv1D" and type(linear).__module__.startswith("transformers.")


def _matrix(linear: Any) -> Tensor:
    return linear.weight.T if _is_conv1d(linear) else linear.weight


def _check_linear(linear: Any, name: str) -> None:
    plain = (type(linear) is nn.Linear or _is_conv1d(linear)) and type(linear.weight) is nn.Parameter
    if not plain or (linear.weight.is_meta and hasattr(linear, OFFLOAD_HOOK)):
        raise ValueError(
            f"{name} has a {type(linear).__module__}.{type(linear).__name__} that is not a plain linear layer in "
            "memory. Convert the model before it is quantised, sharded, offloaded or given adapters."
        )
