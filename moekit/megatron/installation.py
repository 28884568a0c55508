"""`install`: wherever Megatron builds its `MoELayer`, it gets moekit's. Specs and configs stay stock's."""

import atexit
import dataclasses
import os
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_layer as stock

from moekit.megatron.fixes import torch_fallbacks
from moekit.megatron.graphs.repairs import run_relaxed
from moekit.megatron.layer import MoELayer, on_stock_dispatcher
from moekit.megatron.monitor import watch
from moekit.megatron.patching import wrap_permanently
from moekit.megatron.specs import swap_keywords, swap_options
from moekit.megatron.submodules import MoESubmodules

_installations: list["Installation"] = []  # the last one is in force


def install(**options: Any) -> "Installation":
    """From now on, the MoE layers that Megatron builds in this process are moekit's.

    `options` are `swap_moe`'s keywords, and `initial_weights` is "stock" unless it is given.
    The layers' load and traffic go to Megatron's logs, for which every rank must call this.
    It includes `torch_fallbacks`. As a context manager, it lasts until the end of the block.
    """
    if unknown := sorted(options.keys() - swap_keywords()):
        raise ValueError(f"{unknown[0]!r} is not one of moekit's options, which are {', '.join(swap_keywords())}.")
    return Installation(swap_options(**{"initial_weights": "stock"} | options))


class Installation:
    """What `install` returns."""

    def __init__(self, options: MoESubmodules) -> None:
        self._options = options
        self._layers: weakref.WeakSet[MoELayer] = weakref.WeakSet()
        self._has_built = False
        self.may_go_unused = False  # whether it may end with no layer built, and no warning
        self._until_end = ExitStack()
        self._until_end.enter_context(torch_fallbacks())
        self._monitor = self._until_end.enter_context(watch(self._layers))
        wrap_permanently(TransformerConfig, "__post_init__", _post_init)
        stock.MoELayer.__new__ = staticmethod(_new)  # never undone: CPython cannot restore an inherited __new__
        _installations.append(self)
        atexit.register(self.uninstall)

    def uninstall(self) -> None:
        """Layers that are built already stay moekit's."""
        self._end(warn=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        self._end(warn=error is None or (isinstance(error, SystemExit) and not error.code))

    def _end(self, warn: bool) -> None:
        if self not in _installations:
            return
        _installations.remove(self)
        atexit.unregister(self.uninstall)
        self._until_end.close()
        was_used = self._has_built or self._monitor.saw_layers  # perhaps only on another pipeline stage
        if warn and not (was_used or self.may_go_unused) and os.environ.get("RANK", "0") == "0":
            warnings.warn(
                "Megatron built no MoE layer in this process, so moekit did nothing here. Does the model have experts? "
                "For workers that are started in another way, as Ray's are, set MOEKIT_INSTALL=1.",
                stacklevel=3,
            )

    def new_layer(self, cls: type) -> MoELayer:
        """Stands in for `MoELayer.__new__`. Python then calls `__init__` on the result."""
        options = self._options
        kind = MoELayer
        # Code that was written against stock's layer needs stock's stages, and the tensors between them.
        if cls is not stock.MoELayer:
            options = dataclasses.replace(options, kept={"dispatcher": f"the layer is a {cls.__name__}"})
            kind = on_stock_dispatcher(cls)
        layer = object.__new__(kind)
        layer.installed = options
        self._layers.add(layer)
        self._has_built = True
        return layer


def _post_init(post_init: Callable[[TransformerConfig], None], config: TransformerConfig) -> None:
    return run_relaxed(post_init, config) if _installations else post_init(config)


def _new(cls: type, *args: Any, **kwargs: Any) -> Any:
    is_copy = not (args or kwargs)
    if is_copy or not _installations or issubclass(cls, MoELayer):
        return object.__new__(cls)
    return _installations[-1].new_layer(cls)
