"""The dispatcher for a rank that holds every expert whole."""

from collections.abc import Callable

from torch import Tensor

from moekit.router.router import Routing
from moekit.token_dispatcher.base import Delivery, Dispatcher, Parcel


class LocalDispatcher(Dispatcher):
    """Moves nothing: the experts gather their own rows and sum their own outputs. The handle is the ids."""

    def pack(self, tokens: Tensor, routing: Routing, experts_train: bool, most_rows: int | None = None) -> Parcel:
        return Parcel(tokens, routing.weights, routing.expert_ids)

    def send(self, parcel: Parcel) -> Callable[[], Parcel]:
        return lambda: parcel

    def open(self, parcel: Parcel) -> Delivery:
        return Delivery(parcel.rows, parcel.handle, parcel.routes, None, parcel.handle)

    def send_back(self, rows: Tensor, handle: Tensor) -> Tensor:
        return rows

    def unpack(self, rows: Tensor, handle: Tensor) -> Tensor:
        return rows
