"""Stock Megatron's `MoELayer` with each of its three kinds of experts, and moekit's in its place."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from moekit.cli.bench.contenders.base import (
    Layer,
    Unavailable,
    gradient,
    require,
    require_gpu,
    router_and_expert_fields,
)
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.reference import Gradients


class _Stock(Layer):
    """It has the local spec's experts, with a tensor for each, unless a subclass says otherwise."""

    module: Any

    def __init__(self, problem: Problem, use_te: bool = False, grouped: bool = False) -> None:
        super().__init__(problem)
        core = require("megatron.core", "megatron-core")
        specs = require("megatron.core.models.gpt.moe_module_specs", "megatron-core")
        self._moekit = require("moekit.megatron", "megatron-core")
        with self._host():
            if not core.parallel_state.model_parallel_is_initialized():
                core.parallel_state.initialize_model_parallel(
                    expert_model_parallel_size=problem.workload.ep, create_gloo_process_groups=False
                )
                core.tensor_parallel.model_parallel_cuda_manual_seed(0)
            config = core.transformer.TransformerConfig(
                **_fields(problem, use_te),
                moe_grouped_gemm=grouped,
                gradient_accumulation_fusion=problem.workload.as_megatron and self._adds_to_main_grad(core),
            )
            spec = specs.get_moe_module_spec(use_te, problem.workload.experts, grouped)
            self.module = self._adapt(spec)(config=config, layer_number=1).to(problem.device)
        self.module.router.weight.data = problem.router
        self._load_experts()
        if problem.workload.as_megatron:
            self.attach_main_grads()

    def _adds_to_main_grad(self, core: Any) -> bool:
        """Whether the experts' own GEMMs can. Otherwise DDP adds their gradients."""
        return True

    def _adapt(self, spec: Any) -> Any:
        return spec

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x.unsqueeze(1))[0].squeeze(1)

    @contextmanager
    def active(self, training: bool) -> Iterator[None]:
        with self._host(), super().active(training):
            yield

    def _host(self) -> AbstractContextManager[None]:
        """Megatron needs torch patched, and the other contenders must not run under that."""
        return self._moekit.cpu_host() if self.problem.device.type == "cpu" else self._moekit.torch_fallbacks()

    def _weights(self, linear: str) -> list[Tensor]:
        return [getattr(expert, linear).weight for expert in self.module.experts.local_experts]

    def _load_experts(self) -> None:
        for linear, stack in (("linear_fc1", self.problem.weight1), ("linear_fc2", self.problem.weight2)):
            for parameter, weight in zip(self._weights(linear), stack, strict=True):
                parameter.data = weight

    def gradients(self) -> Gradients:
        weight1, weight2 = (map(gradient, self._weights(linear)) for linear in ("linear_fc1", "linear_fc2"))
        return Gradients(gradient(self.module.router.weight), weight1, weight2)


def _fields(problem: Problem, use_te: bool) -> dict[str, Any]:
    """Megatron at its fastest: every fusion that is installed, and the dispatcher that copies least."""
    workload = problem.workload
    fusions = require("megatron.core.transformer.moe.moe_utils", "megatron-core") if use_te else None
    return router_and_expert_fields(problem) | {
        "num_layers": 1,
        "num_attention_heads": 1,
        "bf16": workload.dtype == "bf16",
        "fp16": workload.dtype == "fp16",
        "expert_model_parallel_size": workload.ep,
        "moe_token_dispatcher_type": "alltoall" if workload.ep > 1 else "allgather",
        "bias_activation_fusion": problem.device.type == "cuda",  # by torch.compile, which cpu_host turns off
        "moe_permute_fusion": getattr(fusions, "fused_permute", None) is not None,
        "moe_router_fusion": getattr(fusions, "fused_topk_with_score_function", None) is not None,
    }


class Sequential(_Stock):
    """`SequentialMLP`: a loop over the experts."""

    def _adds_to_main_grad(self, core: Any) -> bool:
        """With Apex."""
        from moekit.megatron.compat import can_fuse_gradients

        return self.problem.device.type == "cuda" and can_fuse_gradients(core.tensor_parallel.ColumnParallelLinear)


class Swapped(_Stock):
    """The same spec after `swap_moe`: moekit as Megatron's layer."""

    def __init__(self, problem: Problem, backend: str = "auto", **changes: Any) -> None:
        self._options = {"backend": backend, **problem.workload.dispatch, **changes}
        super().__init__(problem)

    def _adapt(self, spec: Any) -> Any:
        return self._moekit.swap_moe(spec, **self._options)


class TransformerEngine(_Stock):
    """`TEGroupedMLP`."""

    def __init__(self, problem: Problem) -> None:
        require_gpu(problem)
        require("transformer_engine.pytorch", "transformer-engine")
        super().__init__(problem, use_te=True, grouped=True)

    def _weights(self, linear: str) -> list[Tensor]:
        grouped = getattr(self.module.experts, linear)
        return [getattr(grouped, f"weight{expert}") for expert in range(len(self.problem.local))]


class GroupedGemm(_Stock):
    """`GroupedMLP` of megatron-core 0.16, whose two flat parameters are [E, H, 2F] and [E, F, H] in memory."""

    def __init__(self, problem: Problem) -> None:
        require_gpu(problem)
        require("grouped_gemm", "nv-grouped-gemm")
        if not hasattr(require("megatron.core.transformer.moe.experts", "megatron-core"), "GroupedMLP"):
            raise Unavailable("this megatron-core no longer has experts on grouped_gemm")
        if problem.dtype != torch.bfloat16:
            raise Unavailable("runs only in bf16")
        super().__init__(problem, grouped=True)

    def _adds_to_main_grad(self, core: Any) -> bool:
        return False

    def _load_experts(self) -> None:
        experts = self.module.experts
        for parameter, stack in ((experts.weight1, self.problem.weight1), (experts.weight2, self.problem.weight2)):
            parameter.data.view(stack.mT.shape).copy_(stack.mT)

    def gradients(self) -> Gradients:
        experts = self.module.experts
        weight1 = gradient(experts.weight1).view(self.problem.weight1.mT.shape).mT
        weight2 = gradient(experts.weight2).view(self.problem.weight2.mT.shape).mT
        return Gradients(gradient(self.module.router.weight), weight1, weight2)
