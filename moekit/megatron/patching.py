"""Replacing attributes and functions of Megatron's, for the length of a block or permanently."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

Patches = Iterator[tuple[object, str, object]]  # (owner, name, replacement)
Around = Callable[..., Any]  # called with the real function, and then with that one's arguments


def wrapped(owner: object, name: str, around: Around) -> Patches:
    """Patches that wrap a function, also in the modules that have imported it by name. None if it is already."""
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


def wrap_permanently(owner: object, name: str, around: Around) -> None:
    for place in wrapped(owner, name, around):
        setattr(*place)


def arguments_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Those that a call passes, by name."""
    return inspect.signature(function).bind(*args, **kwargs).arguments


@contextmanager
def override_attrs(owner: object, **attributes: Any) -> Iterator[None]:
    """They go into the instance's own dictionary, where they also hide its class's methods."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


@contextmanager
def applied(*groups: Patches) -> Iterator[None]:
    with ExitStack() as undo:
        for group in groups:
            for owner, name, replacement in group:
                undo.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield
