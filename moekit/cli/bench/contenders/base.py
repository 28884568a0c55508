"""What the contest runs: a whole layer, or the bound that layers are compared with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from moekit.cli.bench.problem import Problem
from moekit.cli.bench.reference import Gradients, Reference
from moekit.cli.bench.results import Role
from moekit.io.messages import quietly


class Unavailable(Exception):
    """A contender cannot run here, for the reason in the message."""


class Layer(ABC):
    """A whole layer: router, sort and experts. Its parameters share the problem's memory where the layout allows."""

    module: nn.Module

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.rows = problem.workload.rows  # that go through its GEMMs
        self.x = problem.x.detach().requires_grad_()

    def forward(self, x: Tensor) -> Tensor:
        """[T, H] -> [T, H]"""
        return self.module(x)

    @abstractmethod
    def gradients(self) -> Gradients: ...

    @contextmanager
    def active(self, training: bool) -> Iterator[None]:
        """Surrounds its steps. Entering and leaving are not timed."""
        self.module.train(training)
        yield

    def step(self, training: bool) -> Tensor:
        y = self.forward(self.x)
        if training:
            y.backward(self.problem.dy)
        return y

    def fresh_step(self, training: bool) -> Tensor:
        """A step whose gradients are not added to the last one's."""
        self.clear_gradients()
        return self.step(training)

    def clear_gradients(self) -> None:
        self.x.grad = None
        if not self.problem.workload.as_megatron:  # there `_after_gradient` clears them, and `main_grad` keeps adding
            self.module.zero_grad(set_to_none=True)

    def check(self, step: Callable[[], Tensor], training: bool, reference: Reference) -> str | None:
        """Run `step`, which is a fresh step or a replay of one. Returns what is wrong with it, or None."""
        if not training:
            return reference.fault_in_inference(step())
        if self.problem.workload.as_megatron:  # the mean of two steps, in which one that overwrites is caught
            self.problem.main_grads.zero_()
            step()
        y = step()
        self.problem.main_grads.div_(2)
        return reference.fault_in_training(y, self.x.grad, self.gradients())

    def attach_main_grads(self) -> None:
        """Do what Megatron's DDP does for each parameter, apart from the reduction."""
        parameters = list(self.module.parameters())
        buffers = self.problem.main_grads.split([parameter.numel() for parameter in parameters])
        for parameter, buffer in zip(parameters, buffers, strict=True):
            vars(parameter).update(main_grad=buffer.view(parameter.shape), grad_added_to_main_grad=False)
            parameter.register_post_accumulate_grad_hook(_after_gradient)


class DenseBound:
    """A layer's six GEMMs, as `torch.bmm` on gathered rows, as many for each expert, into outputs that already exist.

    It has no router, activation, allocation or traffic, so it computes no layer.
    """

    def __init__(self, problem: Problem) -> None:
        experts = min(len(problem.local), problem.workload.rows)
        self._shape = experts, problem.workload.rows // experts  # rounded down, to remain a bound
        self.rows = experts * self._shape[1]
        self._x = problem.x
        self._weight1 = problem.weight1[:experts]
        self._weight2 = problem.weight2[:experts]
        self._products: list[tuple[Tensor, Tensor, Tensor]] = []  # left, right, output

    @contextmanager
    def active(self, training: bool) -> Iterator[None]:
        """The operands last for one turn, to leave the others their memory."""
        weight1 = self._weight1
        weight2 = self._weight2
        x = self._operand(weight1.shape[2])
        a = self._operand(weight2.shape[2])
        z = self._operand(weight1.shape[1])
        y = torch.zeros_like(x)
        self._products = [(x, weight1.mT, z), (a, weight2.mT, y)]
        if training:  # y and z stand for their own gradients
            self._products += [
                (y, weight2, torch.zeros_like(a)),
                (y.mT, a, torch.zeros_like(weight2)),
                (z.mT, x, torch.zeros_like(weight1)),
                (z, weight1, torch.zeros_like(x)),
            ]
        yield
        self._products = []

    def step(self, training: bool) -> Tensor:
        for left, right, output in self._products:
            torch.bmm(left, right, out=output)
        return self._products[1][2]

    fresh_step = step

    def clear_gradients(self) -> None:
        """Each step overwrites the last one's."""

    def check(self, step: Callable[[], Tensor], training: bool, reference: Reference) -> None:
        """There is no right result to compare with."""
        step()

    def _operand(self, width: int) -> Tensor:
        """The tokens' values, repeated. Zeros would flatter a GPU, whose clock depends on the power that it draws."""
        values = self._x.flatten()
        size = self.rows * width
        return values[:size].repeat(-(-size // len(values)))[:size].view(*self._shape, width)


Entrant = Layer | DenseBound  # a contender that has been built for one problem


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    build: Callable[[Problem], Entrant]  # travels to the ranks by pickle, and may raise `Unavailable`


def _after_gradient(parameter: Any) -> None:
    if parameter.grad is not None and not parameter.grad_added_to_main_grad:
        parameter.main_grad.add_(parameter.grad)
    parameter.grad = None


def gradient(parameter: Any) -> Tensor:
    """An idle expert may have none, which means zero."""
    if hasattr(parameter, "main_grad"):
        return parameter.main_grad
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def require(module: str, package: str) -> Any:
    """Import `module`, which pip knows as `package`. A broken installation can raise anything."""
    try:
        with quietly():
            return import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module.partition(".")[0]:
            raise Unavailable(f"{package} is not installed") from None
        raise Unavailable(f"{package} cannot be imported: {type(error).__name__}: {error}") from None


def require_gpu(problem: Problem) -> None:
    if problem.device.type != "cuda":
        raise Unavailable("needs a GPU")


def router_and_expert_fields(problem: Problem) -> dict[str, Any]:
    """The options that `MoEConfig` and Megatron's `TransformerConfig` share."""
    workload = problem.workload
    limit = {"moe_router_num_groups": workload.groups, "moe_router_group_topk": workload.kept_groups}
    return {
        "hidden_size": workload.hidden_size,
        "moe_ffn_hidden_size": workload.expert_size,
        "num_moe_experts": workload.experts,
        "moe_router_topk": workload.top_k,
        "moe_router_pre_softmax": workload.pre_softmax,
        "moe_router_dtype": "fp32",  # in bf16 some scores tie, and layers break ties differently
        "moe_router_load_balancing_type": "aux_loss" if workload.as_megatron else "none",
        "moe_aux_loss_coeff": problem.balance_coefficient,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "params_dtype": problem.dtype,
        "perform_initialization": False,
        **(limit if workload.limited else {}),
    }
