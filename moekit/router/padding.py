"""Whether padding gets experts. Either way it counts in no loss, capacity or statistic."""

from torch import Tensor

from moekit.kernels.routing_ops import choose_top_k
from moekit.router.batch import Batch, Routing


class SkipPadding:
    """Padding is never read, and its output is zero."""

    def skipped(self, padding: Tensor | None) -> Tensor | None:
        """The tokens that the layer must not read."""
        return padding

    def serve(self, routing: Routing, batch: Batch, expert_bias: Tensor | None) -> Routing:
        return routing


class ServePadding(SkipPadding):
    """Padding gets an output, as it does from a dense MLP."""

    def skipped(self, padding: Tensor | None) -> None:
        return None

    def serve(self, routing: Routing, batch: Batch, expert_bias: Tensor | None) -> Routing:
        if batch.padding is None:
            return routing
        unmasked = choose_top_k(batch.logits, None, expert_bias, batch.options.backend, batch.options.eval_rule)
        padding = batch.padding[:, None]
        return Routing(
            unmasked.ids.where(padding, routing.expert_ids), unmasked.weights.where(padding, routing.weights)
        )


def without_padding(x: Tensor, padding_mask: Tensor | None) -> Tensor:
    """`x` [..., H] with zeros where `padding_mask` [...] is True."""
    return x if padding_mask is None else x.masked_fill(padding_mask[..., None], 0)
