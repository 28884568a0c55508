"""Changing an object's attributes for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def having(owner: object, **attributes: Any) -> Iterator[None]:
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
