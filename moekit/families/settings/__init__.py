"""The pieces that families are made of. Each turns a few fields of config.json into Megatron's arguments, and back."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from moekit.families.fields import Fields

Args = Mapping[str, Any]


class Setting(NamedTuple):
    """`write` need not check anything: what it loses is found when its result is read again."""

    read: Callable[[Fields], dict[str, Any]]  # from config.json to Megatron's arguments
    write: Callable[[Args], dict[str, Any]]


def count(field: str, argument: str | None = None) -> Setting:
    name = argument or field
    return Setting(lambda fields: {name: fields.count(field)}, lambda args: {field: args.get(name)})


def number(field: str, argument: str) -> Setting:
    return Setting(lambda fields: {argument: fields.number(field)}, lambda args: {field: args.get(argument)})


def flag(field: str, argument: str) -> Setting:
    return Setting(lambda fields: {argument: fields.flag(field)}, lambda args: {field: bool(args.get(argument))})


def opposite(field: str, argument: str) -> Setting:
    return Setting(lambda fields: {argument: not fields.flag(field)}, lambda args: {field: not args.get(argument)})


def rate(field: str, argument: str, off: float | None = 0.0) -> Setting:
    """A dropout or a noise. `off` is how Megatron says zero."""
    return Setting(
        lambda fields: {argument: fields.rate(field) or off}, lambda args: {field: args.get(argument) or 0.0}
    )
