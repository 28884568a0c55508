"""Finding a model's dense MLPs, reading them, and making sure that they are what their descriptions say."""

import inspect
import warnings
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.conversion.converted import ConvertedMLP
from moekit.conversion.mlps import DenseMLP, describer_of, plain_activation
from moekit.conversion.recipe import MLPWeights
from moekit.transformers_internals import OFFLOAD_HOOK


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
        rounding = (
            5e-2 if x.element_size() == 2 or torch.is_autocast_enabled(x.device.type) else 5e-3
        ) * expected.norm()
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
