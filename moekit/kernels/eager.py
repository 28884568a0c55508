"""Going round torch's dispatcher when nothing needs it. Its overhead is a large part of decoding one token."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def is_plain_inference(tensor: Tensor) -> bool:
    """Whether `tensor` is real, and neither autograd nor any kind of tracing has to see what is done with it."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )


def call(op: Any, function: Callable[..., Any], first: Tensor, *rest: Any) -> Any:
    """Call `op`, or if that makes no difference the `function` that it was made from."""
    return (function if is_plain_inference(first) else op)(first, *rest)


def without_autocast(tensor: Tensor) -> AbstractContextManager:
    device = tensor.device.type
    enabled = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if enabled else nullcontext()
