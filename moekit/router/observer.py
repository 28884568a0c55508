"""A look at each call's routing, for a framework that has metrics of its own."""

from torch import Tensor, nn

from moekit.router.batch import Batch, Routing


class Observer:
    def __call__(self, router: nn.Module, gate_logits: Tensor, routing: Routing, batch: Batch) -> None:
        """`gate_logits` [T, E] are from before any noise or forced balance. Only Megatron looks."""
