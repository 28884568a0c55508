"""Names that load on first use, so that importing a package does not wait for torch or need an extra."""

import ast
from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(namespace: dict[str, Any]) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__all__`, `__getattr__` and `__dir__`, for the names that it imports under `if TYPE_CHECKING`.

    So they are listed once, where type checkers read them too. Those of its own subpackages stay out of `__all__`.
    """
    package = namespace["__name__"]
    source = ast.parse(namespace["__loader__"].get_source(package))
    block = next(node for node in source.body if isinstance(node, ast.If))
    imports = [node for node in block.body if isinstance(node, ast.ImportFrom)]
    homes = {alias.name: node.module or package for node in imports for alias in node.names}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes[name] == package:
            return import_module(f"{package}.{name}")
        namespace[name] = getattr(import_module(homes[name]), name)
        return namespace[name]

    return sorted(name for name in homes if homes[name] != package), load, lambda: sorted({*namespace, *homes})
