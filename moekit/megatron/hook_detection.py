"""Detecting outside code in a part of the layer: a hook, a wrapper or a patch.

The fast paths call neither stock's methods nor its linears, and would skip such code. So each call asks first, through
a `cached_check`. Every query here notes what it has read, and the check runs again only when some of that has changed.
A patch may be older than moekit's import, so it is recognised by the package that its code comes from.
"""

import dis
import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import cache, partial, partialmethod, wraps
from types import FunctionType, MappingProxyType
from typing import Any, TypeVar

import torch
from torch import nn

from moekit.torch_internals import CALL_IMPL, GLOBAL_HOOK_TABLES, HOOK_TABLES, MODULES, PARAMETERS, has_other_hooks

Result = TypeVar("Result")

# The packages whose code moekit's fast paths stand for.
ORIGINAL_PACKAGES = ["megatron.core", "transformer_engine", "torch", "moekit"]
# Their hooks only fetch parameters or keep track of modules, whatever the call's arguments and results are.
_ENGINES = (
    "megatron.core.distributed",
    "megatron.core.models.common.combined_1f1b_mfsdp_scheduler",
    "megatron_fsdp",
    "transformer_engine.pytorch.graph",  # on every module during a warm-up, which must take the capture's path
    "moekit.",
)

said: set[str] = set()
_EMPTY: dict = {}  # one copy for thousands of empty hook tables, so that it stays in the processor's cache
_lacks_all: Callable[..., bool] = type({}.keys()).isdisjoint
_shared_union = cache(frozenset.union)


class _Snapshot:
    """A check's result, and everything that the check looked at: each `read(source, argument)`, with its value.

    There may be thousands, and cache misses are most of their cost. So they lie in columns, and share what they can.
    """

    def __init__(self, owner: object) -> None:
        sources: list[object] = []
        arguments: list[Any] = []
        self.reads: list[Callable[[Any, Any], object]] = []
        self.sources = sources
        self.arguments = arguments
        self.values: list[object] = []
        self.absent: dict[int, int] = {}  # by the id of a dict: the place of the keys that it does not have
        self.result: Any = None

        def release(_: object) -> None:
            """The columns may hold the owner's `__dict__`, which holds this. Its tensors would linger in that cycle."""
            sources.clear()
            arguments.clear()

        self.owner = weakref.ref(owner, release)

    def __reduce__(self) -> tuple:
        """A copy of the owner gets None in its place."""
        return type(None), ()

    def add(self, read: Callable[[Any, Any], object], source: object, argument: object) -> None:
        self.reads.append(read)
        self.sources.append(weakref.proxy(source) if source is self.owner() else source)
        self.arguments.append(argument)
        self.values.append(_copied(read(source, argument)))

    def add_absent(self, namespace: dict, name: str) -> None:
        if id(namespace) not in self.absent:
            self.absent[id(namespace)] = len(self.reads)
            self.add(_lacks_all, namespace.keys(), frozenset())
        place = self.absent[id(namespace)]
        self.arguments[place] = _shared_union(self.arguments[place], (name,))


_open_snapshot: ContextVar[_Snapshot | None] = ContextVar("open_snapshot", default=None)


def cached_check(check: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Decorates a function of one object, or a method without arguments, that asks this module's queries.

    Anything else that it reads must be declared with `depends_on`. A check may call other checks. Under
    `torch.compile` it is traced like any other code, with the answers about classes taken as constants.
    """
    key = f"{check.__module__}.{check.__qualname__}"

    @wraps(check)
    def cached(owner: Any) -> Result:
        if torch.compiler.is_compiling() or _open_snapshot.get() is not None:
            return check(owner)
        last = owner.__dict__.get(key)
        try:  # the reads are all built-in functions, so this comparison runs no Python
            is_own = last is not None and last.owner() is owner
            if is_own and list(map(operator.call, last.reads, last.sources, last.arguments)) == last.values:
                return last.result
        except AttributeError:  # one has been deleted
            pass
        snapshot = _Snapshot(owner)
        token = _open_snapshot.set(snapshot)
        try:
            snapshot.result = check(owner)
        finally:
            _open_snapshot.reset(token)
        owner.__dict__[key] = snapshot
        return snapshot.result

    return cached


def depends_on(source: object, *attributes: str) -> None:
    """The running check reads the class of `source`, any children that it has, and these attributes (no tensors)."""
    for name in ("__class__", *attributes):
        _note(getattr if hasattr(source, name) else hasattr, source, name)
    if isinstance(source, nn.Module) and getattr(source, MODULES):
        _note(getattr, source, MODULES)


def _note(read: Callable[[Any, Any], object], source: object, argument: object) -> None:
    if not torch.compiler.is_compiling() and (snapshot := _open_snapshot.get()) is not None:
        snapshot.add(read, source, argument)


def _contains(namespace: dict, name: str) -> bool:
    if name in namespace:
        _note(operator.contains, namespace, name)
    elif not torch.compiler.is_compiling() and (snapshot := _open_snapshot.get()) is not None:
        snapshot.add_absent(namespace, name)
    return name in namespace


def _copied(value: object) -> object:
    """Hook tables and namespaces change in place."""
    if isinstance(value, dict | MappingProxyType):
        return dict(value) or _EMPTY
    if type(value) is tuple:
        return tuple(map(_copied, value))
    return list(value) if isinstance(value, list) else value


_hook_tables_in = operator.itemgetter(*HOOK_TABLES)


def has_hook(module: nn.Module) -> bool:
    """Whether outside code sees the module's calls. A `forward` that is set on the instance counts too."""
    own = module.__dict__
    _note(operator.call, _hook_tables_in, own)
    tables = [own[name] for name in HOOK_TABLES]
    return _contains(own, "forward") or _contains(own, CALL_IMPL) or has_other_hooks(tables, _ENGINES)


@torch.compiler.assume_constant_result
def has_global_hook() -> bool:
    _note(operator.call, tuple, GLOBAL_HOOK_TABLES)
    return has_other_hooks(GLOBAL_HOOK_TABLES, _ENGINES)


def hidden_method(owner: object, methods: Collection[str]) -> str | None:
    """The first of `methods` that is set on the instance."""
    for name in methods:
        if _contains(owner.__dict__, name):
            return name
    return None


def hides_a_member(module: nn.Module, kind: type) -> bool:
    """Whether an attribute of the instance hides a parameter, or a method of `kind` that `forward` may call."""
    return hidden_method(module, (*_methods_of(kind), *getattr(module, PARAMETERS))) is not None


def has_parameter(module: nn.Module, name: str) -> bool:
    parameters = getattr(module, PARAMETERS)
    if not torch.compiler.is_compiling():
        _note(operator.contains, parameters.items(), (name, None))
    return parameters.get(name, False) is not None and _contains(parameters, name)


@torch.compiler.assume_constant_result
def _methods_of(kind: type) -> tuple[str, ...]:
    return _list_methods(kind)  # the compiler would trace through a cached function


@cache
def _list_methods(kind: type) -> tuple[str, ...]:
    """Without those that every module has."""
    attributes = (pair for owner in kind.__mro__ if owner not in nn.Module.__mro__ for pair in vars(owner).items())
    kinds = FunctionType | staticmethod | classmethod
    names = (name for name, value in attributes if isinstance(value, kinds) and takes_part_in_a_call(name))
    return tuple(name for name in names if name != "forward")  # which `has_hook` covers


@torch.compiler.assume_constant_result
def patch_on(owner: Any, names: Collection[str] | None = None) -> str | None:
    """The name of a function that outside code has put on a class or a Python module."""
    attributes = vars(owner)
    if isinstance(owner, type):
        _note(getattr, owner, "__bases__")
    if names is None or isinstance(owner, type):
        _note(operator.call, vars, owner)
    else:  # a few of a module's many names
        for each in names:
            _note(dict.get, attributes, each)
    watched = (name for name in attributes if (takes_part_in_a_call(name) if names is None else name in names))
    name = next((name for name in watched if not _is_original(attributes[name])), None)
    return name and f"{owner.__name__.rpartition('.')[2]}.{name}"


def defines(kind: type, names: Collection[str]) -> bool:
    """Whether the class itself, and not a base, has any of these attributes."""
    _note(operator.call, vars, kind)
    return any(name in vars(kind) for name in names)


def takes_part_in_a_call(method: str) -> bool:
    """False for the methods that build or save a module. moekit runs those as stock does, patched or not."""
    if method.startswith("__"):
        return method == "__call__"
    return method not in ("reset_parameters", "set_layer_number") and "state" not in method


def _is_original(value: Any) -> bool:
    value = getattr(value, "__func__", value) if isinstance(value, classmethod | staticmethod) else value
    if isinstance(value, FunctionType):  # `functools.wraps` copies `__module__`, but not the globals
        packages = [value.__globals__.get("__name__", ""), *_imports_of(value)]
        inner = getattr(value, "__wrapped__", None)
        if packages[0] == "torch.utils._contextlib" and _is_routing(inner):
            return False  # a decorator such as `no_grad`, which stock's routing never has
        return all(map(is_original_package, packages)) and _is_original(inner)
    if isinstance(value, partial | partialmethod):
        return False
    if isinstance(value, type):
        return is_original_package(value.__module__)
    return not callable(value) or is_original_package(type(value).__module__)


def _imports_of(function: FunctionType) -> list[str]:
    """slime edits Megatron's source. Its edits show as imports of its own code inside the routing's functions."""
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
    """Python's own "once" would warn again whenever anybody changes the warning filters."""
    if message not in said:
        said.add(message)
        warnings.warn(message, stacklevel=2)
