"""Fine-grained activation offloading: Megatron's manager moves what the fused op keeps to the host and back.

The op keeps just two large tensors. Its input is what stock offloads as `expert_fc1`, and Z as `moe_act`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from megatron.core.pipeline_parallel.fine_grained_activation_offload import FineGrainedActivationOffloadingInterface
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from moekit.kernels.autograd import is_z
from moekit.megatron import compat
from moekit.router.recompute import is_recompute


def with_offloading(compute: Callable[..., Tensor], config: TransformerConfig) -> Callable[..., Tensor]:
    """`compute` is the experts' call, whose first argument is its rows."""
    if not (config.fine_grained_activation_offloading and torch.is_grad_enabled()):
        return compute
    modules = config.offload_modules or ()
    takes_input = "expert_fc1" in modules or "fused_group_mlp" in modules
    takes_z = "moe_act" in modules or "fused_group_mlp" in modules
    if not (takes_input or takes_z):
        return compute
    name = compat.OFFLOAD_GROUP_OF_BOTH if takes_input and takes_z else "moe_act" if takes_z else "expert_fc1"

    def offloading(x: Tensor, *rest: Any) -> Tensor:
        if is_recompute():  # whose tensors are needed at once
            return compute(x, *rest)
        shape = x.shape

        def is_wanted(saved: Tensor) -> bool:
            if is_z(saved):
                return takes_z
            return takes_input and saved.shape == shape and not isinstance(saved, nn.Parameter)

        group = FineGrainedActivationOffloadingInterface(True, x, name)
        outer = _hooks_in_force()
        with group as x, _only(is_wanted, outer):
            y = compute(x, *rest)
        return compat.commit_offload(group, y, config)

    return torch.compiler.disable(offloading) if torch.compiler.is_compiling() else offloading


class _Offloaded(NamedTuple):
    tag: object


def _only(is_wanted: Callable[[Tensor], bool], outer: object) -> AbstractContextManager:
    """Narrow the manager's hooks, which would take every saved tensor. It sets none outside a training step."""
    hooks = _hooks_in_force()
    if hooks == outer:
        return nullcontext()
    pack, unpack = hooks
    return torch.autograd.graph.saved_tensors_hooks(
        lambda saved: _Offloaded(pack(saved)) if is_wanted(saved) else saved,
        lambda packed: unpack(packed.tag) if isinstance(packed, _Offloaded) else packed,
    )


def _hooks_in_force() -> Any:
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(True)
