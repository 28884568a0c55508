"""The options that trade a start-up cost for speed: fused attention, compiled modules and overlapped communication."""

from functools import partial
from typing import Any, NamedTuple

import torch

from moekit.sharding.plan import Plan


class Fusions(NamedTuple):
    attention: bool
    compile: bool
    overlap: bool

    def check(self, plan: Plan, device_type: str, sequence_parallel: bool) -> None:
        if (self.attention or self.compile) and plan.policy is None:
            raise ValueError("fused_attention and compile need a policy, which says what to fuse.")
        if self.overlap and not (sequence_parallel and self.compile):
            raise ValueError("overlap=True needs sequence_parallel=True and compile=True.")
        if self.overlap and device_type != "cuda":
            raise ValueError(f"overlap=True uses PyTorch's asynchronous tensor parallelism, which {device_type} lacks.")


def fuse_attention(model: Any, plan: Plan) -> None:
    fused = {module: split.fused for module, split in plan.splits.items() if split.fused is not None}
    if not fused:
        model.set_attn_implementation("sdpa")
    for module, forward in fused.items():
        module.forward = partial(forward, module)


def compile_layers(plan: Plan, options: dict[str, Any]) -> None:
    """Each split module with its collectives, and each norm. An MoE block has its own kernels, and shapes that vary."""
    children = (child for layer in plan.layers for child in layer.children())
    modules = [*plan.splits, *(child for child in children if type(child).__name__.endswith("Norm"))]
    # They may all share one budget, and each needs graphs for training and evaluation, and for even and odd lengths.
    with_room = torch.compiler.config.patch(recompile_limit=64)  # type: ignore[attr-defined]
    for module in modules:
        module.forward = with_room(torch.compile(module.forward, options=options))
