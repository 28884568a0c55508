"""How the router's losses join a backward pass without being added to the model's loss, and at what scale.

Their gradients must be scaled as the model's loss is, or they would outweigh it, or vanish beside it.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor

from moekit.kernels import eager
from moekit.torch_internals import after_backward, disable_compile, tree_leaves

# The module, class and name of each method that takes a loss and scales it. None of them has a hook.
_SCALING_METHODS = (
    ("torch.amp.grad_scaler", "GradScaler", "scale"),
    ("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler", "scale"),
    ("accelerate", "Accelerator", "backward"),
)
_scales: "WeakSet[LossScale]" = WeakSet()


class LossScale:
    """One router's. Until it is set, it is what `_SCALING_METHODS` have multiplied the loss by, or else 1."""

    def __new__(cls) -> Self:
        """Unlike `__init__`, this runs for copies too."""
        scale = super().__new__(cls)
        _scales.add(scale)
        return scale

    def __init__(self) -> None:
        self.is_set = False
        with torch.inference_mode(False):  # it changes in place, in any mode
            self.value = torch.ones((), dtype=torch.float64, device="cpu")

    def set(self, scale: float | Tensor | None) -> None:
        self.is_set = scale is not None
        self.write(1 if scale is None else scale)

    def write(self, scale: float | Tensor) -> None:
        # Through `data`, or a compiled backward pass would refuse a scale that was set after its forward pass.
        own = self.value.data
        own.fill_(scale.to(own.device) if isinstance(scale, Tensor) else scale)


def follow_loss_scaling() -> None:
    """Wrap those of `_SCALING_METHODS` that are imported by now."""
    for module, kind, method in _SCALING_METHODS:
        if owner := getattr(sys.modules.get(module), kind, None):
            _wrap(owner, method)


@cache
def _wrap(owner: type, method: str) -> None:
    scale_loss: Callable = getattr(owner, method)

    @wraps(scale_loss)
    def wrapper(self: object, *args: Any, **kwargs: Any) -> Any:
        _hook_losses((args, kwargs))
        return scale_loss(self, *args, **kwargs)

    setattr(owner, method, wrapper)


@disable_compile
def _hook_losses(arguments: tuple) -> None:
    for loss in tree_leaves(arguments) if _scales else ():
        if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1:
            loss.register_hook(_scale_this_backward)


@disable_compile
def _scale_this_backward(grad: Tensor) -> None:
    """The gradient of the unscaled loss is its scale, and autograd has it before it comes to any router."""
    unset = [scale for scale in _scales if not scale.is_set]
    for scale in unset:
        scale.write(grad.detach().reshape(()))

    def restore() -> None:
        for scale in unset:
            scale.write(1)

    after_backward(restore)


def attach_loss(carrier: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
    """Returns `carrier`. Any backward pass through it also minimises `scale * loss`."""
    if torch.compiler.is_exporting():  # which keeps an op's backward, and drops a Function's
        return _attach_op(carrier, loss, scale)
    return (_AttachUnderTransforms if eager.is_transformed() else _AttachLoss).apply(carrier, loss, scale)


class _AttachLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale  # not saved: it may still change, since a loss scaler may only know it by backward
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        read = _read_late if eager.is_plain(grad) else _read_late_op
        return grad, read(ctx.scale, grad), None


class _AttachUnderTransforms(torch.autograd.Function):
    """The same in the form that `torch.func` needs, which costs more host time."""

    generate_vmap_rule = True

    @staticmethod
    def forward(carrier: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        return carrier.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.scale = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, _read_late(ctx.scale, grad), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor) -> Tensor:
        return tangent


def _read_late(scale: Tensor, grad: Tensor) -> Tensor:
    """`scale` in `grad`'s dtype. An op that takes a gradient is one that no compiler moves into the forward pass."""
    return scale.to(grad.dtype, copy=True)


_read_late_op = torch.library.custom_op("moekit::read_late", _read_late, mutates_args=())
_read_late_op.register_fake(lambda scale, grad: grad.new_empty(()))

_attach_op = torch.library.custom_op("moekit::attach_loss", _AttachUnderTransforms.forward, mutates_args=())
_attach_op.register_fake(_AttachUnderTransforms.forward)
_attach_op.register_autograd(_AttachLoss.backward, setup_context=_AttachUnderTransforms.setup_context)
