"""Carrying out a plan of loans: copies of experts go to their borrowers, and the copies' gradients come home.

It happens inside the experts' own call, where their parameters are whole and fresh. A copy is an activation, so no
optimizer or checkpoint sees it, and a parameter's hooks run only once its gradient has come home.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moekit.distributed.collectives import AllToAll, start_transfer, tied
from moekit.distributed.placement import ExpertPlacement
from moekit.distributed.traffic import ByteCounter
from moekit.kernels.activations import working_dtype
from moekit.kernels.fused import Options
from moekit.kernels.low_rank import Adapters
from moekit.kernels.main_grad import main_grads, owner_of
from moekit.kernels.operands import ExpertWeights, PerExpert
from moekit.token_dispatcher.loan_plan import Loan

Compute = Callable[[Tensor, Tensor, Tensor, ExpertWeights, Options, int | None], Tensor]  # as `fused_experts`


class Loans(NamedTuple):
    """One rank's part in a plan."""

    lent: list[int]  # the local experts that it sends, by borrower
    collective: AllToAll  # with an expert for a row
    own_routes: int
    borrowed_routes: int
    always_return_gradients: bool  # because a parameter that is frozen here may train on another rank

    @classmethod
    def under(
        cls,
        plan: list[Loan],
        routes: np.ndarray,
        placement: ExpertPlacement,
        group: ProcessGroup | None,
        sent: ByteCounter,
        always_return_gradients: bool,
    ) -> "Loans":
        """`routes` [E] are each expert's. Under expert tensor parallelism, a slice goes to the rank with that slice."""
        own = placement.local_experts
        out = sorted((loan for loan in plan if loan.expert in own), key=lambda loan: loan.borrower)
        back = [loan for loan in plan if loan.borrower == placement.ep_rank]

        def by_rank(ep_ranks: list[int]) -> list[int]:
            ranks = np.array(ep_ranks, dtype=int) * placement.tp_size + placement.tp_rank
            return np.bincount(ranks, minlength=placement.num_ranks).tolist()

        send_counts = by_rank([loan.borrower for loan in out])
        receive_counts = by_rank([loan.expert // len(own) for loan in back])
        return cls(
            [loan.expert - own.start for loan in out],
            AllToAll(group, send_counts, receive_counts, sent),
            int(routes[own].sum()) - sum(loan.routes for loan in out),
            sum(loan.routes for loan in back),
            always_return_gradients,
        )

    def compute(
        self,
        run: Compute,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: ExpertWeights,
        options: Options,
        num_routes: int | None = None,
    ) -> Tensor:
        """`run`, for `ids` that also name borrowed experts. A rank's own experts work while the copies travel."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.compute)(run, x, ids, weights, experts, options, num_routes)
        count = len(experts.weight1)
        parameters = {name: tensors for name, tensors in experts._asdict().items() if tensors is not None}
        copies = [
            self._copies(tensors, options if name.startswith("weight") else None)
            for name, tensors in parameters.items()
        ]
        copies += [self._copies(tensors, None) for tensors in (options.adapters.tensors() if options.adapters else ())]
        arrival = start_transfer(self.collective, *copies)

        own_ids = ids.masked_fill(ids >= count, -1)
        y = run(x, own_ids, weights, experts, options, min(self.own_routes, ids.numel()))
        borrowed = arrival()
        if not self.borrowed_routes:
            return tied(y, *borrowed)  # it must still take part when the gradients go home

        adapters = borrowed[len(parameters) :]
        experts = ExpertWeights(**dict(zip(parameters, borrowed, strict=False)))
        # The copies' gradients are never put off: they must start home at the same point of backward on every rank.
        options = options._replace(
            into_main_grad=False, backlog=None, turn=None, adapters=Adapters.of(*adapters) if adapters else None
        )
        borrowed_ids = (ids - count).clamp(min=-1)
        return y + run(x, borrowed_ids, weights, experts, options, min(self.borrowed_routes, ids.numel()))

    def _copies(self, tensors: PerExpert, options: Options | None) -> Tensor:
        """[len(lent), ...]. `options` are given for the matrices, whose gradients the op may take round autograd."""
        inputs = parameters = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        is_delayed = options is not None and options.backlog is not None
        trains = any(each.requires_grad for each in parameters)
        # Delayed matrices stay out of the graph, where hooks would take their gradients for complete.
        if is_delayed or not trains:
            inputs = [parameters[0].new_empty(0).requires_grad_(trains or self.always_return_gradients)]
        home = _Home(
            tensors, parameters, self.lent, options is not None and options.into_main_grad, is_delayed or not trains
        )
        return _Copy.apply(home, *inputs)


class _Home(NamedTuple):
    """Where one kind of parameter is, and how its gradient gets there."""

    tensors: PerExpert
    parameters: list[Tensor]  # the same, as a list of one stacked tensor or of one for each expert
    lent: list[int]
    into_main_grad: bool
    outside_graph: bool

    def take(self, of_copies: Tensor) -> list[Tensor | None]:
        """Take the copies' gradients. It returns those that are left for autograd, one for each of `parameters`."""
        totals: dict[int, Tensor] = {}
        for expert, gradient in zip(self.lent, of_copies.to(working_dtype(of_copies.dtype)), strict=True):
            totals[expert] = totals[expert] + gradient if expert in totals else gradient
        if (buffers := main_grads(self.parameters) if self.into_main_grad else None) is not None:
            for expert, total in totals.items():
                buffers[expert].add_(total)
            totals = {}
        gradients = self._as_parameters({expert: total.to(of_copies.dtype) for expert, total in totals.items()})
        if not self.outside_graph:
            return gradients
        for parameter, gradient in zip(map(owner_of, self.parameters), gradients, strict=True):
            if gradient is not None and parameter.requires_grad:  # its hooks run later, with the rest of it
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        return [None]

    def _as_parameters(self, by_expert: dict[int, Tensor]) -> list[Tensor | None]:
        if not (isinstance(self.tensors, Tensor) and by_expert):
            return [by_expert.get(expert) for expert in range(len(self.parameters))]
        stack = next(iter(by_expert.values())).new_zeros(self.tensors.shape)
        for expert, gradient in by_expert.items():
            stack[expert] = gradient
        return [stack]


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, home: _Home, *inputs: Tensor) -> Tensor:
        ctx.home = home
        if not home.lent:
            return home.tensors[0].new_empty(0, *home.tensors[0].shape)
        return torch.stack([home.tensors[expert] for expert in home.lent])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("max_rank_load has no second derivative. Unset it.")
        return None, *ctx.home.take(grad)
