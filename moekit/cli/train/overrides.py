"""`--set name=value`: any field of Megatron's `TransformerConfig` or of `DispatchOptions`, read by its own type."""

import ast
import collections.abc
import dataclasses
import difflib
import enum
import math
import types
import typing
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from moekit.config import DispatchOptions
from moekit.io.messages import RunError, quietly
from moekit.kernels.experts.activations import squared_relu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_ACTIVATIONS = {"gelu": F.gelu, "relu": F.relu, "silu": F.silu, "squared_relu": squared_relu}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    if not assignments:  # importing Megatron takes seconds, and a bad flag is refused without it
        return {}
    with quietly():
        from megatron.core.transformer import TransformerConfig
    hints = {field.name: field.type for field in dataclasses.fields(TransformerConfig) if field.init}
    hints |= {field.name: field.type for field in dataclasses.fields(DispatchOptions)}
    return dict(parse_assignment(each, hints, "TransformerConfig has no such field.") for each in assignments)


def parse_assignment(assignment: str, hints: dict[str, Any], unknown: str) -> tuple[str, Any]:
    """`hints` has the type of each name, and `unknown` is what to say of any other name."""
    name, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise RunError(f"--set {assignment} must have the form name=value.")
    name = name.replace("-", "_")
    if name not in hints:
        close = difflib.get_close_matches(name, hints, n=1)
        advice = f" Did you mean {close[0]}?" if close else ""
        raise RunError(f"--set {name}: {unknown}{advice}")

    named = _named_values(name, hints[name])
    if text in named:
        return name, named[text]
    for value in (_literal(text), text):
        if _fits(value, hints[name]):
            return name, value
    if _literal(text) is False and {typing.Literal, type(None)} <= set(map(_origin, _options(hints[name]))):
        return name, None  # a choice that is off, as in fp8=false
    raise RunError(f"--set {name}={text}: expected {' or '.join(named) or _describe(hints[name])}.")


def _named_values(name: str, hint: Any) -> dict[str, Any]:
    """The values of this field that are objects, by the names that the command line has for them."""
    if name == "activation_func":
        return _ACTIVATIONS
    for option in _options(hint):
        if option is torch.dtype:
            return DTYPES | {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
        if isinstance(option, type) and issubclass(option, enum.Enum):
            return dict(option.__members__)
    return {}


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _origin(hint: Any) -> Any:
    return typing.get_origin(hint) or hint


def _fits(value: Any, hint: Any) -> bool:
    if len(options := _options(hint)) > 1:
        return any(_fits(value, option) for option in options)
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin is typing.Literal:
        return value in arguments
    if origin is tuple and ... not in arguments and isinstance(value, list | tuple) and len(value) != len(arguments):
        return False
    if origin in (list, tuple):
        return isinstance(value, list | tuple) and all(_fits(item, arguments[0]) for item in value if arguments)
    if hint is float:
        return type(value) in (int, float) and math.isfinite(value)
    return hint is Any or type(value) is (origin or hint)


def _describe(hint: Any) -> str:
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "none"}
    parts: list[str] = []
    for option in _options(hint):
        origin = _origin(option)
        if origin is typing.Literal:
            parts += map(str, typing.get_args(option))
        elif origin in (list, tuple):
            parts.append("a list such as [1, 2]")
        elif origin is collections.abc.Callable:
            parts.append("a function, which only Python code can pass")
        else:
            parts.append(words.get(origin, f"a {getattr(origin, '__name__', origin)}"))
    return " or ".join(parts)
