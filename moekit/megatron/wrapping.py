"""Wrapping a function of Megatron's, also for the modules that have imported it by name."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

Around = Callable[..., Any]  # called with the real function, and then with that one's arguments


def wrapped(owner: object, name: str, around: Around) -> Iterator[tuple[object, str, object]]:
    """Each place that holds the function, with the wrapper to put there. None if it has this wrapper already."""
    real = getattr(owner, name)

    def has_it(function: object) -> bool:
        return getattr(function, "moekit_around", None) == around

    if has_it(inspect.unwrap(real, stop=has_it)):
        return

    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(real, *args, **kwargs)

    vars(wrapper)["moekit_around"] = around
    if not inspect.ismodule(owner):
        yield owner, name, wrapper
        return
    for module in filter(inspect.ismodule, list(sys.modules.values())):
        for alias in [alias for alias, value in list(vars(module).items()) if value is real]:
            yield module, alias, wrapper


def wrap_for_good(owner: object, name: str, around: Around) -> None:
    for place in wrapped(owner, name, around):
        setattr(*place)


def arguments_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Those that a call passes, by name."""
    return inspect.signature(function).bind(*args, **kwargs).arguments
