"""Asking the call stack what another library does not pass on."""

import inspect
from collections.abc import Iterator
from typing import Any


def calling_module() -> str:
    """The name of the module that has called the function which calls this."""
    frame: Any = inspect.currentframe()
    return frame.f_back.f_back.f_globals.get("__name__", "")


def callers(method: str, kind: type) -> Iterator[Any]:
    """The instances of `kind` whose `method` has led to this call, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(owner := frame.f_locals.get("self"), kind):
            yield owner
        frame = frame.f_back
