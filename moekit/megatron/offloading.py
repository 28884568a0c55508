"""Fine-grained activation offloading under Megatron, whose manager makes the copies, on streams of its own."""

from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.pipeline_parallel.fine_grained_activation_offload import FineGrainedActivationOffloadingInterface
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from moekit.megatron import compat
from moekit.moe.offloading import Choice, Compute
from moekit.router.recompute import is_recompute
from moekit.torch_internals import top_saved_tensors_hooks


def offload_through_megatron(compute: Compute, config: TransformerConfig) -> Compute:
    if (choice := Choice.of(config)) is None:
        return compute
    name = compat.OFFLOAD_GROUP_OF_BOTH if all(choice) else "moe_act" if choice.takes_z else "expert_fc1"

    def offloading(x: Tensor, *rest: Any) -> Tensor:
        outer = top_saved_tensors_hooks(True)
        # A recompute's tensors are needed at once, and torch's checkpoint keeps none.
        if is_recompute() or (outer is not None and getattr(outer[0], "__module__", None) == "torch.utils.checkpoint"):
            return compute(x, *rest)
        group = FineGrainedActivationOffloadingInterface(True, x, name)
        with group as x:
            hooks = top_saved_tensors_hooks(True)  # the manager's, which would take every saved tensor
            # Outside a step, the manager sets no hooks.
            with nullcontext() if hooks is None or hooks == outer else choice.applying(hooks, x.shape):
                y = compute(x, *rest)
        return compat.commit_offload(group, y, config)

    return torch.compiler.disable(offloading) if torch.compiler.is_compiling() else offloading
