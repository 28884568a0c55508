"""Fine-grained activation offloading under Megatron, whose manager makes the copies, on streams of its own."""

from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.pipeline_parallel.fine_grained_activation_offload import FineGrainedActivationOffloadingInterface
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from moekit.megatron import compat
from moekit.moe.offloading import Choice, Compute, hooks_in_force
from moekit.router.recompute import is_recompute


def with_offloading(compute: Compute, config: TransformerConfig) -> Compute:
    if (choice := Choice.of(config)) is None:
        return compute
    name = compat.OFFLOAD_GROUP_OF_BOTH if all(choice) else "moe_act" if choice.takes_z else "expert_fc1"

    def offloading(x: Tensor, *rest: Any) -> Tensor:
        if is_recompute():  # whose tensors are needed at once
            return compute(x, *rest)
        group = FineGrainedActivationOffloadingInterface(True, x, name)
        outer = hooks_in_force()
        with group as x:
            hooks = hooks_in_force()  # The manager's would take every saved tensor. It sets none outside a step.
            with nullcontext() if hooks is None or hooks == outer else choice.applying(hooks, x.shape):
                y = compute(x, *rest)
        return compat.commit_offload(group, y, config)

    return torch.compiler.disable(offloading) if torch.compiler.is_compiling() else offloading
