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
from moekit.kernels.main_grad import main_grads, mark_added
from moekit.kernels.op import Backlog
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
        adapters = options.adapters.tensors() if options.adapters else ()
        kinds = [*parameters.items(), *(("adapter", each) for each in adapters)]
        copies = [self._copies(name, tensors, options, weights) for name, tensors in kinds]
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

    def _copies(self, name: str, tensors: PerExpert, options: Options, weights: Tensor) -> Tensor:
        """[len(lent), ...]. Their backward leads to the routing `weights` too, as that of every collective does."""
        parameters = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        is_matrix = name.startswith("weight")  # only those have gradients that the op may take round autograd
        trains = any(each.requires_grad for each in parameters)
        backlog = options.backlog if is_matrix and trains else None
        home = _Home(name, tensors, parameters, self.lent, is_matrix and options.into_main_grad, backlog)
        if not (trains or self.always_return_gradients):
            return _Copy.apply(home)
        anchor = weights if weights.requires_grad else weights.new_empty(0).requires_grad_()
        # Delayed matrices stay out of the graph, where hooks would take their gradients for complete.
        return _Copy.apply(home, anchor, *(parameters if trains and backlog is None else ()))


class _Home(NamedTuple):
    """Where one kind of parameter is, and how its gradient gets there."""

    name: str
    tensors: PerExpert
    parameters: list[Tensor]  # the same, as a list of one stacked tensor or of one for each expert
    lent: list[int]
    into_main_grad: bool
    backlog: Backlog | None

    def take(self, of_copies: Tensor) -> list[Tensor | None]:
        """Take the copies' gradients. It returns those for autograd: one for each of `parameters`, or none at all."""
        if not any(each.requires_grad for each in self.parameters):
            return []
        totals: dict[int, Tensor] = {}
        for expert, gradient in zip(self.lent, of_copies.to(working_dtype(of_copies.dtype)), strict=True):
            totals[expert] = totals[expert] + gradient if expert in totals else gradient
        if (buffers := main_grads(self.parameters) if self.into_main_grad else None) is not None:
            for expert, total in totals.items():
                buffers[expert].add_(total)
            return self._stand_ins() if self.backlog is None else []  # or else `backward_dw` gives them, later
        gradients = self._as_parameters({expert: total.to(of_copies.dtype) for expert, total in totals.items()})
        if self.backlog is None:
            return gradients
        self.backlog[-1].borrowers[self.name] = gradients  # the rank's own experts have just left that entry
        return []

    def _stand_ins(self) -> list[Tensor | None]:
        """Autograd makes the stream of DDP's hook wait only for the nodes that give the parameter a gradient."""
        written = {0 if isinstance(self.tensors, Tensor) else expert for expert in self.lent}
        return [mark_added([each])[0] if index in written else None for index, each in enumerate(self.parameters)]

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
        return None, None, *ctx.home.take(grad)
