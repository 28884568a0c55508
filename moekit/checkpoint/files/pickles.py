"""Pickles, read without importing or calling anything that they name, and written back as they were.

Only containers are built. Any other class or function becomes an inert `Foreign` class of the same name, which
remembers what it was given. So Megatron's enums and numpy's random state pass through, with neither library.
"""

import argparse
import codecs
import collections
import copyreg
import pickle
import re
import types
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch

from moekit.checkpoint.model.tiled import Tiled, same
from moekit.io.messages import RunError

_BUILT: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
    "collections.OrderedDict": collections.OrderedDict,
    "_codecs.encode": lambda text, encoding: codecs.latin_1_encode(text)[0],  # how protocol 2 spells bytes
    "builtins.bytes": lambda: b"",
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "torch.Size": torch.Size,
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}
_CARRIED = {
    *("_io.BytesIO", "builtins.bytearray", "builtins.getattr", "pathlib.PosixPath", "pathlib._local.PosixPath"),
    *("signal.Signals", "torch.device", "torch.Tensor", "torch._C.Generator", "torch.nn.parameter.Parameter"),
    *("numpy.dtype", "numpy.ndarray", "numpy.dtypes.UInt32DType"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *("megatron.core.enums.ModelType", "megatron.model.enums.ModelType"),
    *("megatron.core.optimizer.optimizer_config.OptimizerConfig", "megatron.core.transformer.enums.AttnBackend"),
    *(f"megatron.core.transformer.enums.{name}" for name in ("CudaGraphModule", "CudaGraphScope")),
    "megatron.core.transformer.enums.InferenceCudaGraphScope",
    *(f"megatron.core.rerun_state_machine.Rerun{name}" for name in ("Diagnostic", "Mode", "State")),
}


class NotAllowed(RunError):
    """A pickle names a class that is not on the allowlist."""

    finding: str  # the message without its advice, for a reader that takes no further classes


class Foreign:
    """Stands for an object of a class that is not imported, or for the result of a call that is not made."""

    origin: tuple[str, str]  # module and name
    arguments: tuple
    was_called = False
    state: Any = None

    def __new__(cls, *arguments: Any) -> "Foreign":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *arguments: Any) -> None:
        self.was_called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("entries", []).append((key, value))

    def append(self, value: Any) -> None:
        vars(self).setdefault("elements", []).append(value)

    def __reduce__(self) -> tuple:
        new = copyreg.__newobj__  # type: ignore[attr-defined]
        call = (type(self), self.arguments) if self.was_called else (new, (type(self), *self.arguments))
        return *call, self.state, iter(vars(self).get("elements", ())), iter(vars(self).get("entries", ()))

    def __repr__(self) -> str:
        return f"{'.'.join(self.origin)}{self.arguments}"


@cache
def foreign(module: str, name: str) -> type[Foreign]:
    return type("Foreign", (Foreign,), {"origin": (module, name)})


class Unpickler(pickle.Unpickler):
    """`allowed` names further classes to carry along. None takes all, for a pickle that is never written back."""

    def __init__(self, file: IO[bytes], label: str, allowed: Collection[str] | None) -> None:
        super().__init__(file)
        self.label = label
        self.allowed = allowed
        self.met: set[str] = set()  # the classes that were not built

    def find_class(self, module: str, name: str) -> Any:
        module = "builtins" if module == "__builtin__" else module
        full = f"{module}.{name}"
        if full in _BUILT:
            return _BUILT[full]
        if self.allowed is None or full in _CARRIED or full in self.allowed or full in _allowed_in_torch():
            self.met.add(full)
            return foreign(module, name)
        finding = f"{self.label} holds {full}, which is not on the allowlist."
        refusal = NotAllowed(
            f"{finding} If you trust it, pass --allow-class {full}, or in Python use "
            "torch.serialization.add_safe_globals. It is then carried along, and still never run."
        )
        refusal.finding = finding
        raise refusal

    def load(self) -> Any:
        try:
            return super().load()
        except (RunError, OSError):
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise RunError(f"{self.label} is damaged ({type(error).__name__}: {error}).") from None


@contextmanager
def no_further_classes() -> Iterator[None]:
    """Around the reading of a file that moekit wrote itself, where --allow-class is no remedy."""
    try:
        yield
    except NotAllowed as refusal:
        raise RunError(f"{refusal.finding} It was not run.") from None


def load_values(source: Path | IO[bytes], label: object) -> Any:
    """For a user's own values, which must come back as real objects: only those of torch's safe globals are built."""
    try:
        return torch.load(source, "cpu", weights_only=True)
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds {named[1]}, which is not on the allowlist. It was not run" if named else "is damaged"
        raise RunError(f"{label} {cause}.") from error


def equal_trees(a: Any, b: Any) -> bool:
    """For what was unpickled."""
    if isinstance(a, Tiled) and isinstance(b, Tiled):
        return same(a, b)
    if isinstance(a, Foreign | argparse.Namespace) and type(a) is type(b):
        return equal_trees(vars(a), vars(b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(equal_trees(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(equal_trees, a, b))
    return a == b or (a != a and b != b)


def _allowed_in_torch() -> set[str]:
    entries = torch.serialization.get_safe_globals()
    return {each[1] if isinstance(each, tuple) else f"{each.__module__}.{each.__qualname__}" for each in entries}
