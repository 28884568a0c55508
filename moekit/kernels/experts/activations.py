"""The experts' activations, with the derivatives that the lean backward recomputes them for.

Among the 2F outputs of a gated expert's first GEMM, all F gate units come first. With an `interleave` of b, runs of
b gate and b up units alternate instead: for F = 4 and b = 2 the order is g0 g1 u0 u1 g2 g3 u2 u3.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.kernels.dtypes import working_dtype

Elementwise = Callable[[Tensor], Tensor]
Pullback = Callable[[Tensor], Tensor]  # the gradient of an output -> the gradient of its input

_QUICK = 1.702


def squared_relu(z: Tensor) -> Tensor:
    return F.relu(z).square()


def quick_gelu(z: Tensor) -> Tensor:
    return z * torch.sigmoid(_QUICK * z)


def tanh_gelu(z: Tensor) -> Tensor:
    return F.gelu(z, approximate="tanh")


def soft_clamp(z: Tensor, scale: float | None) -> Tensor:
    """`z` near zero, and never beyond ±`scale`."""
    return z if scale is None else torch.tanh(z / scale) * scale


def split_units(z: Tensor, interleave: int | None) -> tuple[Tensor, Tensor]:
    """[..., 2F] -> the gate and the up units, both [..., F]. They may be views."""
    if interleave is None:
        gate, up = z.chunk(2, dim=-1)
        return gate, up
    gate, up = z.unflatten(-1, (-1, 2, interleave)).unbind(-2)
    return gate.flatten(-2), up.flatten(-2)


def interleaved(plain: Tensor, interleave: int | None, dim: int = -1) -> Tensor:
    """A tensor whose `dim` has the plain order, in the order that `interleave` gives."""
    if interleave is None:
        return plain
    dim %= plain.ndim
    runs = [half.unflatten(dim, (-1, interleave)) for half in plain.chunk(2, dim)]
    return torch.stack(runs, dim + 1).flatten(dim, dim + 2)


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
    "tanh_geglu": (tanh_gelu, True),
    "silu": (F.silu, False),
    "quick_gelu": (quick_gelu, False),
    "tanh_gelu": (tanh_gelu, False),
    "gelu": (F.gelu, False),
    "relu": (F.relu, False),
    "squared_relu": (squared_relu, False),
}

# (grad, z, out) -> grad * f'(z), written to out. Autograd differentiates every other function.
_DERIVATIVES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "silu": lambda grad, z, out: torch.ops.aten.silu_backward.grad_input(grad, z, grad_input=out),
    "gelu": lambda grad, z, out: torch.ops.aten.gelu_backward.grad_input(grad, z, grad_input=out),
    "quick_gelu": lambda grad, z, out: torch.ops.aten.silu_backward.grad_input(grad, _QUICK * z, grad_input=out),
    "tanh_gelu": lambda grad, z, out: torch.ops.aten.gelu_backward.grad_input(
        grad, z, approximate="tanh", grad_input=out
    ),
    "relu": lambda grad, z, out: torch.ops.aten.threshold_backward.grad_input(grad, z, 0, grad_input=out),
    "squared_relu": lambda grad, z, out: torch.mul(grad, F.relu(z), out=out).mul_(2),
}

_MEGATRONS_MODULES = ("megatron.core.activations", "megatron.core.fusions.fused_bias_geglu")  # so as not to import them
_MEGATRONS_NAMES = {"fast_gelu": "tanh_gelu", "quick_gelu": "quick_gelu", "squared_relu": "squared_relu"}

# A torch op cannot take a function, so it takes a key. Other functions stay here while someone holds them.
_OTHERS: WeakValueDictionary[str, Elementwise] = WeakValueDictionary()
_FOR_GOOD: dict[str, Elementwise] = {}


def is_named(function: Elementwise) -> bool:
    """Whether the kernels have `function` built in."""
    return _name_of(function) is not None


def _name_of(function: Elementwise) -> str | None:
    for key in _DERIVATIVES:
        if function is NAMED[key][0]:
            return key
    if isinstance(function, partial):
        is_tanh_form = function.func is F.gelu and function.keywords == {"approximate": "tanh"}
        return "tanh_gelu" if is_tanh_form else None
    if getattr(function, "__module__", None) in _MEGATRONS_MODULES:
        return _MEGATRONS_NAMES.get(function.__name__)
    return None


def key_of(function: Elementwise, like: Tensor, widths: tuple[int, int] = (1, 1)) -> str:
    """The key under which `function_of` finds `function`, which will run on tensors such as `like`.

    A `RowFunction` needs the `widths` of its input and its output.
    """
    if name := _name_of(function):
        return name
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


class Activation(NamedTuple):
    """`f(z)`, or `f(min(gate, clamp)) * (clip(up, ±clamp) + offset)` for `z = [gate, up]`.

    A `RowFunction` is the first kind, whatever it does inside.
    With `tanh_clamp`, the first kind is `f(soft_clamp(z))`. The second needs SiLU for f, and is Kimi K3's
    `soft_clamp(gate) * sigmoid(gate) * (soft_clamp(up) + offset)`, in which up's scale is `tanh_clamp_up`.
    Results are new tensors in the working dtype. A caller may ask for a named activation's in a narrower `dtype`.
    """

    key: str
    gated: bool
    clamp: float | None = None
    offset: float = 0.0
    tanh_clamp: float | None = None
    tanh_clamp_up: float | None = None
    interleave: int | None = None  # of the gate and up units in z

    @property
    def is_named(self) -> bool:
        return self.key in _DERIVATIVES

    def __call__(self, z: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        z = z.to(self.result_dtype(z.dtype, dtype))
        function = function_of(self.key)
        gate, up = self._halves(z) if self.gated else (z, None)
        if self.tanh_clamp is not None and up is not None:
            return soft_clamp(gate, self.tanh_clamp).mul_(gate.sigmoid()).mul_(up)
        if self.tanh_clamp is not None:
            gate = soft_clamp(gate, self.tanh_clamp)
        # A user's function may work in place, or return a tensor that it keeps.
        opened = function(gate) if self.key in _DERIVATIVES else function(gate.clone()).clone()
        return opened if up is None else opened.mul_(up)

    def with_pullback(self, z: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, Pullback]:
        """The activation of `z`, and the function that turns its gradient, which it overwrites, into that of `z`."""
        z = z.to(self.result_dtype(z.dtype, dtype))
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
                raw_gate, raw_up = split_units(z, self.interleave)
                dgate.masked_fill_(raw_gate > self.clamp, 0)
                dup.masked_fill_(raw_up.abs() > self.clamp, 0)
            if self.tanh_clamp_up is not None:
                dup.mul_(_soft_clamp_slope(split_units(z, self.interleave)[1], self.tanh_clamp_up))
            return interleaved(dz, self.interleave)

        return opened * up, pullback

    def _halves(self, z: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = split_units(z, self.interleave)
        if self.tanh_clamp_up is not None:
            up = soft_clamp(up, self.tanh_clamp_up)
        if self.clamp is not None:
            gate = gate.clamp(max=self.clamp)
            up = up.clamp(-self.clamp, self.clamp)
        return gate, up + self.offset if self.offset else up

    def result_dtype(self, z_dtype: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
        may_be_narrow = self.key in _DERIVATIVES and self.tanh_clamp is None  # the clamp's slope, 1 - tanh², cancels
        return asked if asked and may_be_narrow else working_dtype(z_dtype)

    def _differentiate(self, z: Tensor) -> tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]:
        """What multiplies the up units, or is the result without any, and its derivative as that of `_plainly`."""
        if self.tanh_clamp is None:
            return self._plainly(z)
        clamped = soft_clamp(z, self.tanh_clamp)
        slope = _soft_clamp_slope(z, self.tanh_clamp)
        if not self.gated:
            output, derivative = self._plainly(clamped)
            return output, lambda grad, out: derivative(grad, out).mul_(slope)
        sigmoid = z.sigmoid()
        slope.addcmul_(clamped, 1 - sigmoid).mul_(sigmoid)
        return clamped.mul_(sigmoid), lambda grad, out: torch.mul(grad, slope, out=out)

    def _plainly(self, z: Tensor) -> tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]:
        """`f(z)`, and the function of (grad, out) that writes `grad * f'(z)`."""
        function = function_of(self.key)
        if self.is_named:
            return function(z), lambda grad, out: _DERIVATIVES[self.key](grad, z, out)
        output, pullback = _through_autograd(function, z)
        slope = pullback(torch.ones_like(output))
        return output, lambda grad, out: torch.mul(grad, slope, out=out)


def _soft_clamp_slope(z: Tensor, scale: float) -> Tensor:
    return 1 - torch.tanh(z / scale).square_()


def _through_autograd(function: Callable[[Tensor], Tensor], z: Tensor) -> tuple[Tensor, Pullback]:
    # Inside a torch op, autograd is off at a level that `enable_grad` does not reach, and this does.
    with torch.inference_mode(False), torch.enable_grad():
        leaf = z.detach().requires_grad_()
        output = function(leaf.clone())
    return output.detach().clone(), lambda grad: torch.autograd.grad(output, leaf, grad)[0]
