"""Noticing outside code in a part of the layer: a hook, a wrapper or a patch.

The fast paths call neither stock's methods nor its linears, and would skip such code. So each call asks here first.
A patch may be older than moekit's import, so it is known by where its code comes from, and not by a change.
A compiler traces the questions about instances, and takes the answers about classes for constants.
"""

import dis
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from functools import partial, partialmethod
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

# The packages whose code moekit's fast paths stand for.
ORIGINAL_PACKAGES = ["megatron.core", "transformer_engine", "torch", "moekit"]
# Their hooks only fetch parameters or keep track of modules, whatever the call's arguments and results are.
_ENGINES = ("megatron.core.distributed", "megatron_fsdp", "torch.utils.module_tracker", "moekit.")

_verdicts: dict[tuple, tuple[tuple, str | None]] = {}  # with the attributes' values that each was made for
said: set[str] = set()


def has_hook(module: nn.Module) -> bool:
    """Whether outside code sees the module's calls. A `forward` that is set on the instance counts too."""
    own = module.__dict__  # much quicker than a module's `getattr`
    before = own["_forward_pre_hooks"]
    after = own["_forward_hooks"]
    if "forward" in own or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return True
    return bool(before or after) and _any_from_outside(before, after)


def has_own_method(module: nn.Module) -> bool:
    """Whether an attribute of the instance hides a method. Only a change in their number makes it look again."""
    if torch.compiler.is_compiling():
        return hidden_method(module, _methods_of(type(module))) is not None
    own = module.__dict__
    if own.get("_moekit_attributes") == len(own):
        return False
    if hidden_method(module, _methods_of(type(module))):
        return True
    own["_moekit_attributes"] = len(own.keys() | {"_moekit_attributes"})
    return False


def hidden_method(owner: object, methods: Iterable[str]) -> str | None:
    """The first of `methods` that is set on the instance."""
    own = owner.__dict__
    for name in methods:
        if name in own:
            return name
    return None


@torch.compiler.assume_constant_result
def _methods_of(kind: type) -> tuple[str, ...]:
    """Without those of every module."""
    attributes = (pair for owner in kind.__mro__ if owner not in nn.Module.__mro__ for pair in vars(owner).items())
    return tuple(name for name, value in attributes if isinstance(value, FunctionType) and takes_part_in_a_call(name))


@torch.compiler.assume_constant_result
def has_global_hook() -> bool:
    return _any_from_outside(
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_backward_pre_hooks,
        torch_module._global_backward_hooks,
    )


def _any_from_outside(*tables: dict[int, Callable]) -> bool:
    for hooks in tables:
        for hook in hooks.values():
            if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_ENGINES):
                return True
    return False


@torch.compiler.assume_constant_result
def patch_on(owner: Any, names: Collection[str] | None = None) -> str | None:
    """The name of a function that outside code has put on a class or a Python module. `names` must be hashable."""
    attributes = vars(owner)
    values = tuple(attributes.values())
    known = _verdicts.get((owner, names))
    if known is None or known[0] != values:
        watched = (name for name in attributes if (takes_part_in_a_call(name) if names is None else name in names))
        name = next((name for name in watched if not _is_original(attributes[name])), None)
        known = _verdicts[owner, names] = values, name and f"{owner.__name__.rpartition('.')[2]}.{name}"
    return known[1]


def takes_part_in_a_call(method: str) -> bool:
    """The other methods build a module, or save it, and moekit's parts run them as stock's do."""
    if method.startswith("__"):
        return method == "__call__"
    return method not in ("reset_parameters", "set_layer_number") and "state" not in method


def _is_original(value: Any) -> bool:
    value = getattr(value, "__func__", value) if isinstance(value, classmethod | staticmethod) else value
    if isinstance(value, FunctionType):  # `functools.wraps` copies `__module__`, but not the globals
        packages = [value.__globals__.get("__name__", ""), *_imports_of(value)]
        inner = getattr(value, "__wrapped__", None)
        if packages[0] == "torch.utils._contextlib" and _is_routing(
            inner
        ):  # `no_grad`, say, which stock puts on none of it
            return False
        return all(map(is_original_package, packages)) and _is_original(inner)
    if isinstance(value, partial | partialmethod):
        return False
    if isinstance(value, type):
        return is_original_package(value.__module__)
    return not callable(value) or is_original_package(type(value).__module__)


def _imports_of(function: FunctionType) -> list[str]:
    """slime edits Megatron's source. What gives that away is an import of its own code inside the function."""
    if not _is_routing(function):
        return []
    steps = dis.get_instructions(function)
    return [step.argval for step in steps if step.opname == "IMPORT_NAME" and "." in step.argval]


def _is_routing(function: object) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").endswith((".moe.router", ".moe.moe_utils"))


@torch.compiler.assume_constant_result
def is_original_package(name: str) -> bool:
    top = name.partition(".")[0]
    in_library = top in sys.stdlib_module_names and top != "unittest"  # as a decorator or a helper, but not as a mock
    return in_library or any(f"{name}.".startswith(f"{package}.") for package in ORIGINAL_PACKAGES)


@torch.compiler.assume_constant_result
def say_once(message: str) -> None:
    """Python's own memory of a warning is lost whenever anybody changes the filters."""
    if message not in said:
        said.add(message)
        warnings.warn(message, stacklevel=2)
