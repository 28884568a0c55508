"""Fine-grained activation offloading: what the fused op keeps for backward waits in the host's memory.

The op keeps just two large tensors. Its input is what Megatron offloads as `expert_fc1`, and Z as `moe_act`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from moekit.config import Config
from moekit.kernels.experts.op import is_z
from moekit.router.recompute import is_recompute
from moekit.torch_internals import top_saved_tensors_hooks

Compute = Callable[..., Tensor]  # the experts' op, whose first argument is its rows
Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # autograd's, to pack and unpack a saved tensor


class Choice(NamedTuple):
    takes_input: bool
    takes_z: bool

    @classmethod
    def of(cls, config: Config) -> Self | None:
        """None if a call that is made now has nothing to offload."""
        if not (config.fine_grained_activation_offloading and torch.is_grad_enabled()):
            return None
        modules = config.offload_modules or ()
        choice = cls(*(name in modules or "fused_group_mlp" in modules for name in ("expert_fc1", "moe_act")))
        return choice if any(choice) else None

    def applying(self, hooks: Hooks, input_shape: torch.Size, min_size: int = 0) -> AbstractContextManager:
        """In this context `hooks` get the chosen tensors, and no others."""
        pack, unpack = hooks

        def is_chosen(saved: Tensor) -> bool:
            if is_z(saved):
                return self.takes_z
            return self.takes_input and saved.shape == input_shape and not isinstance(saved, nn.Parameter)

        def keep(saved: Tensor) -> object:
            if saved.numel() >= min_size and is_chosen(saved):
                return _Packed(pack(saved))
            return saved if isinstance(saved, nn.Parameter) else saved.detach()  # FSDP may give it other memory

        return torch.autograd.graph.saved_tensors_hooks(
            keep, lambda kept: unpack(kept.content) if isinstance(kept, _Packed) else kept
        )


class _Packed(NamedTuple):
    content: object


def offload_to_host(compute: Compute, config: Config) -> Compute:
    """Outside Megatron. The copies are on the current stream, so they cost their time."""
    if (choice := Choice.of(config)) is None:
        return compute

    def offloading(x: Tensor, *rest: Any) -> Tensor:
        # A recompute's tensors are needed at once, and a checkpoint's hooks keep none.
        if is_recompute() or top_saved_tensors_hooks(True) is not None:
            return compute(x, *rest)
        with choice.applying((_to_host, _to_device), x.shape, config.min_offloaded_tensor_size):
            return compute(x, *rest)

    return torch.compiler.disable(offloading) if torch.compiler.is_compiling() else offloading


def _to_host(saved: Tensor) -> tuple[Tensor, torch.device]:
    copy = torch.empty(saved.shape, dtype=saved.dtype, device="cpu", pin_memory=saved.is_cuda)
    return copy.copy_(saved.detach(), non_blocking=saved.is_cuda), saved.device


def _to_device(packed: tuple[Tensor, torch.device]) -> Tensor:
    copy, device = packed
    return copy.to(device, non_blocking=True)
