"""Putting code around a module's own forward method."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import nn


def wrap(module: nn.Module, outer: Callable[..., Any]) -> None:
    """Calls now go to `outer(forward, *args, **kwargs)`. Later wrappers, and all hooks, are outside it."""
    module.forward = update_wrapper(partial(outer, module.forward), module.forward)


def with_input(change: Callable[[Any], Any], args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A call's arguments with the first one changed, which transformers also passes as `hidden_states`."""
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}
