"""The experts' activations, with the derivatives that the lean backward recomputes them for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

Elementwise = Callable[[Tensor], Tensor]
Pullback = Callable[[Tensor], Tensor]  # the gradient of an output -> the gradient of its input

_QUICK = 1.702


def squared_relu(z: Tensor) -> Tensor:
    return F.relu(z).square()


def quick_gelu(z: Tensor) -> Tensor:
    return z * torch.sigmoid(_QUICK * z)


@dataclass(frozen=True)
class RowFunction:
    """An activation that takes whole rows, [n, 2F or F] -> [n, F], and so does any gating itself."""

    function: Callable[[Tensor], Tensor]

    def __call__(self, z: Tensor) -> Tensor:
        return self.function(z).to(z.dtype)


# The names that `expert_mlp` takes: the function, and whether it gates a second half of the input.
NAMED: dict[str, tuple[Elementwise, bool]] = {
    "swiglu": (F.silu, True),
    "geglu": (F.gelu, True),
    "quick_geglu": (quick_gelu, True),
    "silu": (F.silu, False),
    "quick_gelu": (quick_gelu, False),
    "gelu": (F.gelu, False),
    "relu": (F.relu, False),
    "squared_relu": (squared_relu, False),
}

# (grad, z, out) -> grad * f'(z), written to out. Autograd differentiates every other function.
_DERIVATIVES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "silu": lambda grad, z, out: torch.ops.aten.silu_backward.grad_input(grad, z, grad_input=out),
    "gelu": lambda grad, z, out: torch.ops.aten.gelu_backward.grad_input(grad, z, grad_input=out),
    "quick_gelu": lambda grad, z, out: torch.ops.aten.silu_backward.grad_input(grad, _QUICK * z, grad_input=out),
    "relu": lambda grad, z, out: torch.ops.aten.threshold_backward.grad_input(grad, z, 0, grad_input=out),
    "squared_relu": lambda grad, z, out: torch.mul(grad, F.relu(z), out=out).mul_(2),
}

_MEGATRONS_MODULES = ("megatron.core.activations", "megatron.core.fusions.fused_bias_geglu")  # so as not to import them

# A torch op cannot take a function, so it takes a key. Other functions stay here while someone holds them.
_OTHERS: WeakValueDictionary[str, Elementwise] = WeakValueDictionary()
_FOR_GOOD: dict[str, Elementwise] = {}


def is_named(function: Elementwise) -> bool:
    """Whether the kernels have `function` built in."""
    return any(function is known for known, _ in NAMED.values())


def key_of(function: Elementwise, like: Tensor, widths: tuple[int, int] = (1, 1)) -> str:
    """The key under which `function_of` finds `function`, which will run on tensors such as `like`.

    A `RowFunction` needs the `widths` of its input and its output.
    """
    for key in _DERIVATIVES:
        if function is NAMED[key][0]:
            return key
    if getattr(function, "__module__", None) in _MEGATRONS_MODULES and function.__name__ in _DERIVATIVES:
        return function.__name__
    with torch.enable_grad():
        sample = function(like.new_zeros(1, widths[0], dtype=working_dtype(like.dtype)))
    if sample.requires_grad:
        raise ValueError(
            f"The activation {function!r} has trainable parameters, which the fused experts cannot "
            "train. Use a function without parameters."
        )
    if sample.shape != (1, widths[1]):
        raise ValueError(
            f"The activation {function!r} must turn [1, {widths[0]}] into [1, {widths[1]}], "
            f"but gives {list(sample.shape)}."
        )
    key = f"function at {id(function):#x}"
    try:
        _OTHERS[key] = function
    except TypeError:  # such as Tensor.tanh, to which there are no weak references
        _OTHERS[key] = _FOR_GOOD.setdefault(key, partial(function))
    return key


def function_of(key: str) -> Elementwise:
    return NAMED[key][0] if key in _DERIVATIVES else _OTHERS[key]


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Elementwise maths and sums run in at least fp32."""
    return torch.promote_types(dtype, torch.float32)


class Activation(NamedTuple):
    """`f(z)`, or `f(min(gate, clamp)) * (clip(up, ±clamp) + offset)` for `z = [gate, up]`.

    A `RowFunction` is the first kind, whatever it does inside.
    Results are new tensors in the working dtype. A caller may ask for a named activation's in a narrower `dtype`.
    """

    key: str
    gated: bool
    clamp: float | None = None
    offset: float = 0.0

    @property
    def is_named(self) -> bool:
        return self.key in _DERIVATIVES

    def __call__(self, z: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        z = self._cast(z, dtype)
        function = function_of(self.key)
        gate, up = self._halves(z) if self.gated else (z, None)
        # A user's function may work in place, or return a tensor that it keeps.
        opened = function(gate) if self.is_named else function(gate.clone()).clone()
        return opened if up is None else opened.mul_(up)

    def with_pullback(self, z: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, Pullback]:
        """The activation of `z`, and the function that turns its gradient, which it overwrites, into that of `z`."""
        z = self._cast(z, dtype)
        if isinstance(function := function_of(self.key), RowFunction):
            return _through_autograd(function, z)
        if not self.gated:
            opened, derivative = self._differentiate(z)
            return opened, lambda grad: derivative(grad, grad)
        gate, up = self._halves(z)
        opened, derivative = self._differentiate(gate)

        def pullback(grad: Tensor) -> Tensor:
            dz = z.new_empty(z.shape)
            dgate, dup = dz.chunk(2, dim=-1)
            torch.mul(grad, opened, out=dup)
            derivative(grad.mul_(up), dgate)
            if self.clamp is not None:
                raw_gate, raw_up = z.chunk(2, dim=-1)
                dgate.masked_fill_(raw_gate > self.clamp, 0)
                dup.masked_fill_(raw_up.abs() > self.clamp, 0)
            return dz

        return opened * up, pullback

    def _halves(self, z: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = z.chunk(2, dim=-1)
        if self.clamp is not None:
            gate = gate.clamp(max=self.clamp)
            up = up.clamp(-self.clamp, self.clamp)
        return gate, up + self.offset if self.offset else up

    def _cast(self, z: Tensor, dtype: torch.dtype | None) -> Tensor:
        return z.to(dtype if dtype and self.is_named else working_dtype(z.dtype))

    def _differentiate(self, z: Tensor) -> tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]:
        """`f(z)`, and the function of (grad, out) that writes `grad * f'(z)`."""
        function = function_of(self.key)
        if self.is_named:
            return function(z), lambda grad, out: _DERIVATIVES[self.key](grad, z, out)
        output, pullback = _through_autograd(function, z)
        slope = pullback(torch.ones_like(output))
        return output, lambda grad, out: torch.mul(grad, slope, out=out)


def _through_autograd(function: Callable[[Tensor], Tensor], z: Tensor) -> tuple[Tensor, Pullback]:
    # Inside a torch op, autograd is off at a level that `enable_grad` does not reach, and this does.
    with torch.inference_mode(False), torch.enable_grad():
        leaf = z.detach().requires_grad_()
        output = function(leaf.clone())
    return output.detach().clone(), lambda grad: torch.autograd.grad(output, leaf, grad)[0]
