"""The six methods of Megatron's dispatchers, for outside code that takes a batch through them by hand.

Their tensors have a row for each route, which moekit's dispatcher never makes. So one of stock's serves such code.
"""

from functools import cache, cached_property
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import token_dispatcher as stock

from moekit.megatron.touches import say_once
from moekit.token_dispatcher.base import Dispatcher

STEPS = frozenset(
    (
        *("dispatch_preprocess", "token_dispatch", "dispatch_postprocess"),
        *("combine_preprocess", "token_combine", "combine_postprocess"),
    )
)


def with_stock_steps(
    dispatcher: Dispatcher, config: TransformerConfig, groups: ProcessGroupCollection, local_experts: range
) -> Dispatcher:
    dispatcher.__class__ = _subclass(type(dispatcher))
    vars(dispatcher)["_stock_arguments"] = (len(local_experts), list(local_experts), config, groups)
    return dispatcher


def check_unpatched(dispatcher: object) -> None:
    if isinstance(dispatcher, _StockSteps) and not STEPS.isdisjoint(dispatcher.__dict__):
        raise RuntimeError(
            f"token_dispatcher.{min(STEPS & vars(dispatcher).keys())} is patched, and moekit's layer does not call it. "
            "Pass dispatcher='stock'."
        )


class _StockSteps:
    _stock_arguments: tuple

    @cached_property
    def _stock(self) -> Any:
        count, experts, config, groups = self._stock_arguments
        gathers = config.moe_token_dispatcher_type == "allgather"
        kind = stock.MoEAllGatherTokenDispatcher if gathers else stock.MoEAlltoAllTokenDispatcher
        say_once("Calls of token_dispatcher's own steps go to Megatron's dispatcher, with its traffic.")
        return kind(count, experts, config=config, pg_collection=groups)


def _step(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._stock, name)(*args, **kwargs)


@cache
def _subclass(kind: type) -> type:
    return type(kind.__name__, (kind, _StockSteps), {name: _step(name) for name in STEPS})
