"""The experts of transformers, Liger and SonicMoE, behind one router.

Their own routers round logits to the model's dtype, and so would choose other experts than the rest do.
"""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from moekit.cli.bench.contenders.base import Layer, Unavailable, gradient, require, require_gpu
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.reference import Gradients
from moekit.cli.bench.routing import route


class _Logits(torch.autograd.Function):
    """`x·Wᵀ` in fp32 at about the cost of a 16-bit router: no fp32 copy of x is kept, and a GPU makes none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        if x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return x.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return grad @ weight, grad.T @ x


class RoutedExperts(Layer):
    def __init__(self, problem: Problem) -> None:
        if problem.workload.ep > 1:
            raise Unavailable("these experts have no expert parallelism of their own")
        super().__init__(problem)
        self.router, self.weight1, self.weight2 = map(nn.Parameter, (problem.router, problem.weight1, problem.weight2))
        self.module = nn.ParameterList([self.router, self.weight1, self.weight2])

    @abstractmethod
    def experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """`x` [T, H], int64 `ids` and fp32 `weights` [T, k] -> [T, H]"""

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, *route(_Logits.apply(x, self.router), self.problem.workload))

    def gradients(self) -> Gradients:
        return Gradients(gradient(self.router), gradient(self.weight1), gradient(self.weight2))


class Transformers(RoutedExperts):
    """Qwen3's experts on `grouped_mm`. Where it exists, "auto" means that too, except to decode on a GPU."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        implementations = require("transformers.integrations.moe", "transformers").ALL_EXPERTS_FUNCTIONS
        qwen = require("transformers.models.qwen3_moe.modeling_qwen3_moe", "transformers")
        workload = problem.workload
        config = qwen.Qwen3MoeConfig(
            hidden_size=workload.hidden_size, moe_intermediate_size=workload.expert_size, num_experts=workload.experts
        )
        config._experts_implementation = "auto" if "auto" in implementations else "grouped_mm"
        with torch.device("meta"):
            self._experts = qwen.Qwen3MoeExperts(config)
        self._experts.gate_up_proj = self.weight1
        self._experts.down_proj = self.weight2

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._experts(x, ids, weights.to(x.dtype))


class Liger(RoutedExperts):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        require_gpu(problem)
        self._function = require("liger_kernel.ops.fused_moe", "liger-kernel").LigerFusedMoEFunction

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._function.apply(x, self.weight1, self.weight2, ids.int(), weights.to(x.dtype))


class SonicMoE(RoutedExperts):
    """In its default layout, where gate and up rows alternate."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        require_gpu(problem)
        if torch.cuda.get_device_capability(problem.device) < (9, 0) or problem.dtype == torch.float32:
            raise Unavailable("needs a Hopper or newer GPU, and a 16-bit dtype")
        self._function = require("sonicmoe", "sonic-moe").moe_general_routing_inputs
        self._swiglu = require("sonicmoe.enums", "sonic-moe").ActivationType.SWIGLU
        self.weight1.data = torch.stack(problem.weight1.chunk(2, dim=1), dim=2).flatten(1, 2)
        tokens = torch.arange(problem.workload.tokens, dtype=torch.int32, device=problem.device)
        self._row_to_token = tokens.repeat_interleave(problem.workload.top_k)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y, _ = self._function(
            x,
            router_scores=weights.flatten(),
            token_indices=self._row_to_token,
            expert_indices=ids.flatten().int(),
            w1=self.weight1.permute(1, 2, 0),
            b1=None,
            w2=self.weight2.permute(1, 2, 0),
            b2=None,
            E=len(self.router),
            stream_id=torch.cuda.current_stream().cuda_stream,
            activation_type=self._swiglu,
            is_inference_mode_enabled=not torch.is_grad_enabled(),
        )
        return y

    def gradients(self) -> Gradients:
        gradients = super().gradients()
        return gradients._replace(weight1=(torch.cat([each[0::2], each[1::2]]) for each in gradients.weight1))
