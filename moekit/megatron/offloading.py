"""Activation offloading under Megatron. Its manager or Transformer Engine makes the copies, on streams of its own."""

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
    if config.cpu_offloading:
        return _through_transformer_engine(compute, marks=not config.cpu_offloading_double_buffering)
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


def _through_transformer_engine(compute: Compute, marks: bool) -> Compute:
    """Its hooks are on the whole layer. Of what the fused op saves, they get only the input and Z.

    From 2.10 they take all but parameters, which would include the view of a single grouped weight. Up to 2.9 they take
    only marked tensors, and their double buffer cannot hold those whose size changes with the routing.
    """

    def offloading(x: Tensor, *rest: Any) -> Tensor:
        hooks = top_saved_tensors_hooks(True)
        if hooks is None or not getattr(hooks[0], "__module__", "").startswith("transformer_engine."):
            return compute(x, *rest)
        pack, unpack = hooks

        def pack_marked(saved: Tensor) -> Any:
            vars(saved)["activation_offloading"] = True
            return pack(saved)

        with Choice(takes_input=True, takes_z=True).applying((pack_marked if marks else pack, unpack), x.shape):
            return compute(x, *rest)

    return torch.compiler.disable(offloading) if torch.compiler.is_compiling() else offloading
