"""`install`: wherever Megatron builds its `MoELayer`, it gets moekit's. Specs and configs stay stock's."""

import weakref
from typing import Any, Self

from megatron.core.transformer.moe import moe_layer as stock

from moekit.megatron.layer import MoELayer
from moekit.megatron.specs import swap_options

_installations: list["Installation"] = []  # the last one is in force


def install(**options: Any) -> "Installation":
    """From now on, the MoE layers that Megatron builds are moekit's. `options` are `swap_moe`'s keywords.

    As a context manager, it lasts until the end of the block.
    """
    stock.MoELayer.__new__ = _new  # for good: CPython cannot give a class the inherited `__new__` back
    _installations.append(Installation(options))
    return _installations[-1]


class Installation:
    def __init__(self, options: dict[str, Any]) -> None:
        self.options = swap_options(**options)
        self.layers: weakref.WeakSet[MoELayer] = weakref.WeakSet()

    def uninstall(self) -> None:
        """Layers that are built already stay moekit's."""
        if self in _installations:
            _installations.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.uninstall()


def _new(cls: type, *args: Any, **kwargs: Any) -> Any:
    if cls is not stock.MoELayer or not _installations or not (args or kwargs):  # `copy` passes no arguments
        return object.__new__(cls)
    layer = MoELayer.__new__(MoELayer, *args, **kwargs)
    _installations[-1].layers.add(layer)
    return layer
