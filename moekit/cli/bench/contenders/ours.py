"""moekit's layer, with one of its back ends."""

from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

import moekit
from moekit.cli.bench.contenders.base import Layer, Unavailable, gradient, router_and_expert_fields
from moekit.cli.bench.contenders.stock import Swapped
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.reference import Gradients


def moekit_layer(problem: Problem, backend: str, **changes: Any) -> Layer:
    """The core's layer, or for Megatron's duty the one that `swap_moe` puts into Megatron's spec."""
    if backend == "triton" and problem.device.type == "cpu":
        raise Unavailable("needs a GPU: Triton's interpreter is never timed")
    # A back end refuses a device or a shape only when it is called. A refusal amid collectives would strand ranks.
    alone = {"num_moe_experts": len(problem.local), "moe_router_num_groups": 1, "moe_router_group_topk": 1}
    try:
        with torch.no_grad():
            _build(problem, backend, None, **alone, moe_router_topk=1, moe_router_pre_softmax=True)(problem.x[:1])
    except ValueError as error:
        raise Unavailable(error) from None
    return (Swapped if problem.workload.as_megatron else MoekitLayer)(problem, backend, **changes)


class MoekitLayer(Layer):
    module: moekit.MoELayer

    def __init__(self, problem: Problem, backend: str, **changes: Any) -> None:
        super().__init__(problem)
        self.module = _build(problem, backend, problem.rank.group, **problem.workload.dispatch | changes)

    def gradients(self) -> Gradients:
        router = self.module.router
        experts = self.module.experts
        return Gradients(gradient(router.weight), gradient(experts.weight1), gradient(experts.weight2))


def _build(problem: Problem, backend: str, group: ProcessGroup | None, **changes: Any) -> moekit.MoELayer:
    config = moekit.MoEConfig(**router_and_expert_fields(problem) | changes, backend=backend, group_score="topk_sum")
    with problem.device:
        layer = moekit.MoELayer(config, group)
    layer.router.weight = nn.Parameter(problem.router[: config.num_moe_experts])
    layer.experts.weight1 = nn.Parameter(problem.weight1)
    layer.experts.weight2 = nn.Parameter(problem.weight2)
    return layer
