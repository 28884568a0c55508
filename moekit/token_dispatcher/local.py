"""The dispatcher for a rank that holds every expert."""

from torch import Tensor

from moekit.router.router import Routing
from moekit.token_dispatcher.delivery import Delivery


class LocalDispatcher:
    """Moves nothing: the experts gather their own rows and sum their own outputs."""

    def dispatch(self, tokens: Tensor, routing: Routing, experts_train: bool = True) -> Delivery:
        return Delivery(tokens, routing.expert_ids, routing.weights, num_routes=None, handle=None)

    def combine(self, rows: Tensor, handle: None) -> Tensor:
        return rows
