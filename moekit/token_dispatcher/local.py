"""The dispatcher for a rank that holds every expert whole."""

from torch import Tensor

from moekit.distributed.traffic import Traffic
from moekit.router.router import Routing
from moekit.token_dispatcher.base import Arrival, Dispatcher, LocalExperts, Received
from moekit.token_dispatcher.counts import Counts


class LocalDispatcher(Dispatcher[None]):
    """Moves nothing: the experts gather their own rows and sum their own outputs."""

    def __init__(self) -> None:
        self.traffic = Traffic()

    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Counts | None = None
    ) -> tuple[Arrival, None]:
        received = Received(tokens, routing.expert_ids, routing.weights, num_routes=None)
        return lambda: received, None

    def combine(self, rows: Tensor, handle: None) -> Tensor:
        return rows
