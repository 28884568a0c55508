"""The layers of transformers, Liger and SonicMoE, as their users would put them into a model.

All get fp32 logits. In the model's dtype some logits tie, and each router would choose other experts than the rest.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moekit.cli.bench.contenders.base import Layer, Unavailable, gradient, require, require_gpu
from moekit.cli.bench.problem import Problem, allowed, balance_loss, count_routes, route
from moekit.cli.bench.reference import Gradients
from moekit.torch_internals import PARAMETERS
from moekit.transformers_internals import EXPERTS_IMPLEMENTATION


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


class _WithLoss(torch.autograd.Function):
    """Returns `y`, whose backward also starts that of `loss`. Megatron attaches its balance loss in this way."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, loss: Tensor) -> Tensor:
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)


class _AsStack(torch.autograd.Function):
    """A weight for each expert, at the least cost to a layer that wants them stacked.

    The `parameters` are views of `stack`, so nothing is copied. Their `main_grad` buffers follow each other, so one
    kernel adds to all of them.
    """

    @staticmethod
    def forward(ctx: Any, stack: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return stack.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first = ctx.parameters[0].main_grad
        first.as_strided(grad.shape, (first.numel(), *first.stride())).add_(grad)
        for parameter in ctx.parameters:
            parameter.grad_added_to_main_grad = True
        return None, *grad.unbind()  # DDP's hooks wait for these


class Peer(Layer):
    """A layer that takes stacked weights. `weight1` is the problem's, in the peer's own order of rows."""

    def __init__(self, problem: Problem, weight1: Tensor | None = None) -> None:
        super().__init__(problem)
        self.router = nn.Parameter(problem.router)
        self._stacks = [problem.weight1 if weight1 is None else weight1, problem.weight2]
        as_megatron = problem.workload.as_megatron
        self._weights = [list(map(nn.Parameter, stack if as_megatron else [stack])) for stack in self._stacks]
        self.module = nn.ParameterList([self.router, *self._weights[0], *self._weights[1]])
        if as_megatron:
            self.attach_main_grads()

    @abstractmethod
    def route_and_compute(self, x: Tensor, logits: Tensor, weight1: Tensor, weight2: Tensor) -> tuple[Tensor, Any]:
        """The output [T, H], and the count of each expert's routes [E] if the balance loss needs it."""

    def forward(self, x: Tensor) -> Tensor:
        workload = self.problem.workload
        logits = _Logits.apply(x, self.router)
        if not workload.as_megatron:
            return self.route_and_compute(x, logits, self._weights[0][0], self._weights[1][0])[0]
        stacks = [_AsStack.apply(stack, *each) for stack, each in zip(self._stacks, self._weights, strict=True)]
        y, counts = self.route_and_compute(x, logits, *stacks)
        if not self.has_balance_loss():
            return y
        return _WithLoss.apply(y, self.problem.balance_coefficient * balance_loss(logits, counts, workload))

    def has_balance_loss(self) -> bool:
        return self.problem.workload.as_megatron and torch.is_grad_enabled()

    def gradients(self) -> Gradients:
        as_megatron = self.problem.workload.as_megatron
        weight1, weight2 = (map(gradient, each) if as_megatron else gradient(each[0]) for each in self._weights)
        return Gradients(gradient(self.router), weight1, weight2)


def _require_one_rank(problem: Problem) -> None:
    if problem.workload.ep > 1:
        raise Unavailable("these experts have no expert parallelism of their own")


class RoutedExperts(Peer):
    """Experts that bring no router, behind one in plain torch."""

    def __init__(self, problem: Problem) -> None:
        _require_one_rank(problem)
        super().__init__(problem)

    @abstractmethod
    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, weight1: Tensor, weight2: Tensor) -> Tensor:
        """`x` [T, H], int64 `ids` and fp32 `weights` [T, k] -> [T, H]"""

    def route_and_compute(self, x: Tensor, logits: Tensor, weight1: Tensor, weight2: Tensor) -> tuple[Tensor, Any]:
        ids, weights = route(logits, self.problem.workload)
        counts = count_routes(ids, self.problem.workload) if self.has_balance_loss() else None
        return self.experts(x, ids, weights, weight1, weight2), counts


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
        setattr(config, EXPERTS_IMPLEMENTATION, "auto" if "auto" in implementations else "grouped_mm")
        with torch.device("meta"):
            self._experts = qwen.Qwen3MoeExperts(config)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, weight1: Tensor, weight2: Tensor) -> Tensor:
        getattr(self._experts, PARAMETERS).update(gate_up_proj=weight1, down_proj=weight2)
        return self._experts(x, ids, weights.to(x.dtype))


class Liger(RoutedExperts):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        require_gpu(problem)
        self._function = require("liger_kernel.ops.fused_moe", "liger-kernel").LigerFusedMoEFunction

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, weight1: Tensor, weight2: Tensor) -> Tensor:
        return self._function.apply(x, weight1, weight2, ids.int(), weights.to(x.dtype))


@dataclass
class _GivenLogits:
    """Stands for a router's weight in `F.linear`, which then returns `logits`."""

    logits: Tensor

    def size(self, dim: int) -> int:
        return self.logits.shape[1 - dim]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[1].logits if function is nn.functional.linear else NotImplemented


class SonicMoE(Peer):
    """The function behind its `MoE` module, with its own top-k and sort. It tunes its GEMMs at the first call.

    The weights have its default layout, in which gate and up rows alternate.
    """

    def __init__(self, problem: Problem) -> None:
        _require_one_rank(problem)
        require_hopper(problem)
        self._function = require("sonicmoe", "sonic-moe").moe_TC_softmax_topk_layer
        super().__init__(problem, torch.stack(problem.weight1.chunk(2, dim=1), dim=2).flatten(1, 2))

    def route_and_compute(self, x: Tensor, logits: Tensor, weight1: Tensor, weight2: Tensor) -> tuple[Tensor, Any]:
        workload = self.problem.workload
        # It has no limit on groups, so it gets masked logits. At top-1 a limit bars no choice.
        y, _, counts = self._function(
            x,
            router_w=_GivenLogits(logits if workload.pre_softmax else allowed(logits, workload)),
            w1=weight1.permute(1, 2, 0),
            b1=None,
            w2=weight2.permute(1, 2, 0),
            b2=None,
            K=workload.top_k,
            stream_id=torch.cuda.current_stream().cuda_stream,
            activation_type="swiglu",
            is_inference_mode_enabled=not torch.is_grad_enabled(),
            is_softmax_over_topk=not workload.pre_softmax,
        )
        return y, counts

    def gradients(self) -> Gradients:
        gradients = super().gradients()
        return gradients._replace(weight1=(torch.cat([each[0::2], each[1::2]]) for each in gradients.weight1))


def require_hopper(problem: Problem) -> None:
    require_gpu(problem)
    if torch.cuda.get_device_capability(problem.device) < (9, 0) or problem.dtype == torch.float32:
        raise Unavailable("needs a Hopper or newer GPU, and a 16-bit dtype")
