"""Giving the experts' parameters their gradients in one order, whatever a micro-batch's routes are.

Megatron's DDP and FSDP reduce a bucket as soon as it is complete, and trust all data-parallel ranks to complete theirs
in the same order. But one may use expert replicas or several chunks while another does not, and backward then reaches
the parameters by other paths. So each parameter also waits for one more node, which runs after all of those paths.
"""

import torch
from torch import Tensor, nn

from moekit.distributed.collectives import tied
from moekit.kernels.experts.wgrad import reserve_order
from moekit.megatron.experts import MegatronExperts
from moekit.torch_internals import disable_compile, set_sequence_nr


@disable_compile
def reserve_gradient_order() -> int | None:
    """To be called before the dispatch."""
    return reserve_order() if torch.is_grad_enabled() else None


@disable_compile
def with_ordered_gradients(rows: Tensor, experts: nn.Module, order: int) -> Tensor:
    """`rows`, whose backward leaves the gradients of `experts` incomplete until the dispatch's backward has ended."""
    # Deferred matrices must stay out of the graph. `backward_dw` gives them their gradients, always in one order.
    defers = isinstance(experts, MegatronExperts) and experts.is_deferring
    parameters = [each for name, each in experts.named_parameters() if not (defers and "weight" in name)]
    link = tied(rows.new_empty(0), *parameters)
    if link.grad_fn is None:
        return rows
    set_sequence_nr(link.grad_fn, order)
    return tied(rows, link)
