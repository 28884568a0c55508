"""Adding weight gradients straight to `main_grad`, the fp32 buffer that Megatron's DDP gives each parameter.

That spares a gradient as large as the experts, its rounding to 16 bits, and a pass over both.
"""

from typing import Any

import torch
from torch import Tensor


def main_grads(parameters: list[Any]) -> list[Tensor] | None:
    """A buffer per expert, or None if the gradients have to go through autograd."""
    for parameter in parameters:
        # Megatron-FSDP has a protocol of its own, in which the buffer may have to be overwritten.
        managed = hasattr(parameter, "grad_added_to_main_grad") and not hasattr(parameter, "__fsdp_param__")
        if not (managed and parameter.requires_grad and getattr(parameter, "main_grad", None) is not None):
            return None
    buffers = [parameter.main_grad for parameter in parameters]
    if any(each.dtype != buffers[0].dtype or not each.is_contiguous() for each in buffers):
        return None
    return list(buffers[0]) if buffers[0].ndim == 3 else buffers


def mark_added(parameters: list[Any]) -> list[Tensor]:
    """Tell DDP not to add these parameters' gradients, and return stand-ins for them.

    DDP's hook starts the reduction, and insists on a gradient. All experts share one tensor of zeros for that.
    """
    zeros = torch.zeros_like(parameters[0])
    for parameter in parameters:
        parameter.grad_added_to_main_grad = True
    return [zeros.detach() for _ in parameters]  # distinct views, which autograd adopts without a copy
