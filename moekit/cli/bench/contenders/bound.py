"""The bound: a layer's six GEMMs and nothing else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from moekit.cli.bench.contenders.base import Entrant
from moekit.cli.bench.problem import Problem
from moekit.cli.bench.reference import Reference


class DenseBound(Entrant):
    """`torch.bmm` on rows that are already gathered, as many for each expert, into outputs that already exist.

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
