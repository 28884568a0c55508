"""What a layer should compute, from a plain fp32 loop that uses none of moekit's layer, and the check against it."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moekit.cli.bench.problem import Problem, balance_loss, count_routes, route

TOLERANCES = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05}  # for the worst token or expert, relative to its norm
_SKETCH_WIDTH = 16


class Gradients(NamedTuple):
    """Of a layer's parameters, laid out as `Problem`'s are."""

    router: Tensor
    weight1: Iterable[Tensor]  # one for each local expert
    weight2: Iterable[Tensor]


class Reference:
    """The right results for a problem.

    Whole weight gradients would not fit beside a large layer, so each is kept multiplied by a few random
    columns. That sketch depends on every element, and has about the same relative error.
    """

    def __init__(self, problem: Problem) -> None:
        workload = problem.workload
        device = problem.device
        self._tolerance = TOLERANCES[workload.dtype]
        hidden = workload.hidden_size
        width = workload.expert_size
        generator = torch.Generator().manual_seed(0)
        self._columns = torch.randn(max(hidden, width), _SKETCH_WIDTH, generator=generator).to(device)

        x = problem.x.detach().float().requires_grad_()
        router = problem.router.detach().float().requires_grad_()
        logits = x @ router.T
        ids, weights = route(logits, workload)
        load = count_routes(ids, workload)
        y = torch.zeros_like(x)
        dx = torch.zeros_like(x)
        dweights = torch.zeros_like(weights)
        sketch1 = x.new_zeros(workload.experts, 2 * width, _SKETCH_WIDTH)
        sketch2 = x.new_zeros(workload.experts, hidden, _SKETCH_WIDTH)
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            inputs = (x[tokens], weights[tokens, slots], *problem.draw_expert(expert))
            output, grads = _run_expert(inputs, problem.dy[tokens].float())
            y[tokens] += output
            dx[tokens] += grads[0]
            dweights[tokens, slots] = grads[1]
            sketch1[expert], sketch2[expert] = self._sketch(grads[2:])
        loss = (weights * dweights).sum() + problem.balance_coefficient * balance_loss(logits, load, workload)
        dx_by_router, self._drouter = torch.autograd.grad(loss, (x, router))
        self._y = y
        self._dx = dx + dx_by_router

        if problem.rank.group is not None:  # an expert serves the tokens of all ranks
            for total in (load, sketch1, sketch2):
                dist.all_reduce(total, group=problem.rank.group)
        self._sketch1 = sketch1[problem.local.start : problem.local.stop]
        self._sketch2 = sketch2[problem.local.start : problem.local.stop]
        self.busiest_expert = float(load.max() / load.mean())
        # With few tokens the terms of the router's gradient can cancel, but their rounding errors do not.
        self._router_floor = 0.25 * float(y.norm()) * (hidden / min(workload.experts, workload.rows)) ** 0.5

    def fault_in_inference(self, y: Tensor) -> str | None:
        return self._fault("the output without gradients", y, self._y)

    def fault_in_training(self, y: Tensor, dx: Tensor | None, gradients: Gradients) -> str | None:
        """What is wrong with these results, or None."""
        return (
            self._fault("the output", y, self._y)
            or self._fault("the input's gradient", torch.zeros_like(y) if dx is None else dx, self._dx)
            or self._fault("the router's gradient", gradients.router, self._drouter, self._router_floor)
            or self._fault("weight1's gradient", torch.stack(self._sketch(gradients.weight1)), self._sketch1)
            or self._fault("weight2's gradient", torch.stack(self._sketch(gradients.weight2)), self._sketch2)
        )

    def _sketch(self, matrices: Iterable[Tensor]) -> list[Tensor]:
        return [matrix.float() @ self._columns[: matrix.shape[1]] for matrix in matrices]

    def _fault(self, what: str, actual: Tensor, expected: Tensor, floor: float = 1e-30) -> str | None:
        """Tokens and experts are judged one by one, since a single wrong one would vanish in a total."""
        if actual.shape != expected.shape:
            return f"{what} has the shape {list(actual.shape)}, not {list(expected.shape)}"
        norms = expected.flatten(1).norm(dim=1)
        usual = float(norms.sum() / norms.count_nonzero().clamp(min=1))
        errors = (actual.detach() - expected).flatten(1).norm(dim=1) / norms.clamp(min=max(usual, floor))
        worst = float(errors.max())
        if worst <= self._tolerance:  # which NaN is not
            return None
        return f"{what} is off by {worst:.2g} of its norm, and {self._tolerance} is allowed"


def _run_expert(inputs: Iterable[Tensor], dy: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The weighted output, and the gradients of the four inputs."""
    leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
    rows, scale, weight1, weight2 = leaves
    gate, up = (rows @ weight1.T).chunk(2, dim=1)
    output = scale[:, None] * ((F.silu(gate) * up) @ weight2.T)
    return output.detach(), torch.autograd.grad(output, leaves, dy)
