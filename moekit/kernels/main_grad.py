"""Adding weight gradients straight to `main_grad`, the fp32 buffer that Megatron's DDP gives each parameter.

That spares a gradient as large as the experts, its rounding to 16 bits, and a pass over both.
"""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from moekit.kernels import eager
from moekit.kernels.operands import PerExpert

_zeros: dict[tuple, Tensor] = {}  # one for each kind of parameter, shared by all layers
_OWNER = "moekit_parameter"


def stand_for(parameter: Tensor, values: Tensor) -> Tensor:
    """Returns `values`, which the op is given in the place of `parameter`, and whose buffer is then that one's."""
    vars(values)[_OWNER] = parameter
    return values


def owner_of(tensor: Tensor) -> Any:
    return getattr(tensor, _OWNER, tensor)


def main_grads(parameters: list[Any]) -> PerExpert | None:
    """The buffers, in the form of the parameters, or None if the gradients have to go through autograd."""
    buffers = []
    for parameter in map(owner_of, parameters):
        # Megatron-FSDP has a protocol of its own, in which the buffer may have to be overwritten.
        managed = hasattr(parameter, "grad_added_to_main_grad") and not hasattr(parameter, "__fsdp_param__")
        buffer = getattr(parameter, "main_grad", None)
        if buffer is None or not (managed and parameter.requires_grad):
            return None
        buffers.append(buffer)
    if len(set(map(attrgetter("dtype"), buffers))) > 1 or not all(map(Tensor.is_contiguous, buffers)):
        return None
    return buffers[0] if buffers[0].ndim == 3 else buffers


def mark_added(parameters: list[Any]) -> tuple[Tensor, ...]:
    """Tell DDP not to add these parameters' gradients, and return stand-ins for them.

    DDP's hook starts the reduction, and insists on a gradient. All experts share one tensor of zeros for that.
    """
    for parameter in map(owner_of, parameters):
        parameter.grad_added_to_main_grad = True
    zeros = _zeros_like(parameters[0])
    return zeros.expand(len(parameters), *zeros.shape).unbind()  # distinct views, which autograd adopts without a copy


def _zeros_like(parameter: Tensor) -> Tensor:
    """Kept from call to call, until something writes to it. One for all of a layer's experts is too large to keep."""
    if parameter.ndim == 3 or not eager.is_plain(parameter.data) or eager.may_be_captured(parameter.device):
        return torch.zeros_like(parameter)
    kind = (parameter.shape, parameter.stride(), parameter.dtype, parameter.device)
    if kind not in _zeros or _zeros[kind]._version:
        _zeros[kind] = torch.zeros_like(parameter)
    return _zeros[kind]
