"""The fields of a config.json, each checked as it is read, and the simplest settings that are made of them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from moekit.io.messages import RunError

Args = Mapping[str, Any]

_LIMITS = {
    re.compile(r"(\w+_)?(num|n)_(\w+_)?layers?|(en|de)coder_layers"): 2**12,  # of any kind, such as MTP layers
    re.compile(r"num_labels"): 2**20,
}
_MAX_EXPERTS_IN_A_LAYER = 2**16
_MAX_EXPERTS_IN_ALL_LAYERS = 2**20


class Fields(dict):
    def __init__(self, fields: Mapping[str, Any], label: object) -> None:
        super().__init__(fields)
        self.label = label

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value: Any = default if self.get(name) is None else self[name]
        if type(value) not in (int, float) or not least <= value < 2**31 or value % 1:
            raise self.wrong_kind(name, "a positive whole number" if least else "a whole number")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value: Any = default if self.get(name) is None else self[name]
        if type(value) not in (int, float) or not 0 < value < 1e300:
            raise self.wrong_kind(name, "a positive number")
        return value

    def rate(self, name: str) -> float:
        """A number that may be zero or left out."""
        return 0.0 if self.get(name) in (None, 0) else self.number(name)

    def flag(self, name: str) -> bool:
        if self.get(name) not in (None, True, False):
            raise self.wrong_kind(name, "true or false")
        return bool(self.get(name))

    def require(self, name: str, allowed: Sequence[Any]) -> None:
        """A field that is left out has the first of the `allowed` values."""
        if self.get(name, allowed[0]) not in allowed:
            usual = allowed[0] if isinstance(allowed[0], str) else json.dumps(allowed[0])
            raise self.refusal(name, f"only {usual} is converted")

    def refusal(self, name: str, reason: str) -> RunError:
        return RunError(f"{self.label} has {name} {json.dumps(self.get(name))}, but {reason}.")

    def wrong_kind(self, name: str, kind: str) -> RunError:
        return RunError(f"{self.label} needs {name} to be {kind}, and has {json.dumps(self.get(name))}.")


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


def check_config_counts(config: Mapping[str, Any], label: object) -> None:
    """A composite model has a config within its config for each part, and a part may have parts."""
    sections = [config]
    while sections:
        for name, value in sections.pop().items():
            if isinstance(value, dict):
                sections.append(value)
            for pattern, limit in _LIMITS.items():
                if isinstance(value, int | float) and value > limit and pattern.fullmatch(name):
                    raise RunError(f"{label} has {name} {value:,}, which is over the limit of {limit:,}.")


def check_expert_count(count: int, layers: int, label: object) -> None:
    """Before anything is done for each expert."""
    for total, limit, where in (
        (count, _MAX_EXPERTS_IN_A_LAYER, "a layer"),
        (count * layers, _MAX_EXPERTS_IN_ALL_LAYERS, "all layers"),
    ):
        if total > limit:
            raise RunError(f"{label} has {total:,} experts in {where}, which is over the limit of {limit:,}.")
