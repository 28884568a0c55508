"""What a program can rely on, as a dictionary from a name to a list of words, and what a change to it breaks.

    "moekit.MoEBlock": ["config", "pre_norm=False", "*", "dropout=0.0", "**options"]
    "$ moekit train --steps": ["takes a value", "default 300"]

Annotations, help texts and the modules that names live in are left out: no program depends on them. Nor is
anything promised that the docs do not show.
"""

import dataclasses
import importlib
import inspect
import json
import re
import typing

import typer.main

MODULES = ("moekit", "moekit.checkpoint", "moekit.hf", "moekit.megatron", "moekit.megatron.ready", "moekit.sharding")


def describe():
    """`signatures` may gain optional parameters, `facts` may gain words, and `exact` entries may not change."""
    surface = {"signatures": {}, "facts": {}, "exact": {}}
    for module in map(importlib.import_module, MODULES):
        surface["facts"][module.__name__] = sorted(module.__all__)
        for name in module.__all__:
            add_object(surface, f"{module.__name__}.{name}", getattr(module, name))
    add_command(surface, "$ moekit", typer.main.get_command(importlib.import_module("moekit.cli").app))
    return surface


def documented(surface, manual):
    """Without the methods, attributes, constructors and optional keywords that the code in `manual` does not show."""
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", manual, re.DOTALL))
    shown = set(re.findall(r"\w+", code.replace("-", "_").replace("__", " ")))  # a keyword may be shown as its flag

    def is_shown(name):
        return name.startswith("$") or name.rpartition(".")[2] in shown

    def parameters(words):
        start = next((index for index, word in enumerate(words) if word.startswith("*")), len(words))
        keywords = [word for word in words[start:] if "=" not in word or is_shown(word.partition("=")[0])]
        return words[:start] + keywords

    def facts(name, words):
        return (
            words if name.startswith("$") else [word for word in words if word.startswith("extends ") or is_shown(word)]
        )

    return {
        "signatures": {name: parameters(words) for name, words in surface["signatures"].items() if is_shown(name)},
        "facts": {name: facts(name, words) for name, words in surface["facts"].items() if is_shown(name)},
        "exact": {name: words for name, words in surface["exact"].items() if is_shown(name)},
    }


def as_json(surface):
    """One entry a line."""
    sections = []
    for section, entries in surface.items():
        lines = [f"{json.dumps(name)}: {json.dumps(words)}" for name, words in sorted(entries.items())]
        sections.append(f'"{section}": {{\n' + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(sections) + "\n}\n"


def add_object(surface, name, value):
    if inspect.isclass(value):
        _add_class(surface, name, value)
    elif inspect.isfunction(value):
        surface["signatures"][name] = _parameters(value)


def _add_class(surface, name, cls):
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == name.partition(".")[0]]
    members = {member for base in own for member in vars(base) if not member.startswith("_")}
    members |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    bases = [f"extends {base.__name__}" for base in cls.__mro__[:-1] if base not in own]
    surface["facts"][name] = [*sorted(members), *bases]
    if issubclass(cls, tuple):  # one more field would break unpacking
        surface["exact"][name] = list(cls._fields)
    if not issubclass(cls, Exception):
        surface["signatures"][name] = _parameters(cls if issubclass(cls, tuple) else cls.__init__)
    for member in members:
        definitions = [getattr(base, member, None) for base in cls.__mro__]
        methods = [_parameters(each) for each in definitions if inspect.isfunction(each) or inspect.ismethod(each)]
        if methods:  # one that only passes its arguments on takes what its base class takes
            telling = (words for words in methods if words != ["*args", "**options"])
            surface["signatures"][f"{name}.{member}"] = next(telling, methods[0])


def _parameters(function):
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words and "*args" not in words:
            words.append("*")
        if parameter.kind is parameter.VAR_POSITIONAL:
            words.append("*args")
        elif parameter.kind is parameter.VAR_KEYWORD:
            words.append("**options")
        elif parameter.default is not parameter.empty:
            words.append(f"{parameter.name}={getattr(parameter.default, '__name__', None) or repr(parameter.default)}")
        elif parameter.name != "self":
            words.append(parameter.name)
    if getattr(function, "__module__", None) == "moekit.megatron.specs" and "**options" in words:
        words += _spec_options()
    return words


def _spec_options():
    """The spec functions take these through `**options`, and one class declares them."""
    from moekit.megatron.specs import swap_keywords
    from moekit.megatron.submodules import MoESubmodules

    names = swap_keywords().keys() - {"experts"}  # which is not the field of that name
    return [f"{each.name}={each.default!r}" for each in dataclasses.fields(MoESubmodules) if each.name in names]


def add_command(surface, name, command):
    """A command's arguments and required flags make a signature, and each flag has its facts."""
    subcommands = getattr(command, "commands", {})
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    flags = [each for each in command.params if each not in arguments]
    surface["facts"][name] = sorted(subcommands)
    words = []
    for place, argument in enumerate(arguments, 1):
        default = "" if argument.required else f"={argument.default!r}"
        words.append(f"argument {place}{'...' * (argument.nargs < 0)}{default}")
    surface["signatures"][name] = [*words, "*", *(flag.opts[0] for flag in flags if flag.required)]
    for flag in flags:
        facts = [f"choice {each}" for each in _choices(typing.get_type_hints(command.callback)[flag.name])]
        facts += ["switch" if flag.is_flag else "takes a value", *["repeatable"] * flag.multiple]
        facts += [] if flag.required else [f"default {flag.default!r}"]
        for spelling in (*flag.opts, *flag.secondary_opts):
            surface["facts"][f"{name} {spelling}"] = facts
    for subname, subcommand in subcommands.items():
        add_command(surface, f"{name} {subname}", subcommand)


def _choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [choice for part in typing.get_args(hint) for choice in _choices(part)]


def breaks(released, current):
    """A line for each way in which a program that was written for `released` would fail on `current`."""
    checks = {"signatures": _broken_calls, "facts": _lost_facts, "exact": _changes}
    lines = []
    for section, check in checks.items():
        for name, words in released[section].items():
            problems = check(words, current[section][name]) if name in current[section] else ["is gone"]
            lines += [f"{name}: {problem}" for problem in problems]
    return lines


def _lost_facts(old, new):
    return [f"has lost {fact!r}" for fact in old if fact not in new]


def _changes(old, new):
    return [f"was {old}, and is {new}"] * (old != new)


def _broken_calls(old, new):
    old_order, old_defaults = _parse(old)
    new_order, new_defaults = _parse(new)
    if new_order[: len(old_order)] != old_order or ("*args" in old and new_order != old_order):
        yield f"took {old_order} by position, and takes {new_order}"
    for name, default in old_defaults.items():
        if name not in new_defaults:
            yield f"has lost {name}"
        elif default is not None and default != new_defaults[name]:
            yield f"{name} defaulted to {default}, and now to {new_defaults[name] or 'nothing'}"
    for name, default in new_defaults.items():
        if default is None and name not in old_defaults and not name.startswith("*"):
            yield f"now needs {name}"


def _parse(words):
    """The names that may be passed by position, and each name's default or None."""
    pairs = [word.partition("=") for word in words]
    end = next((index for index, word in enumerate(words) if word.startswith("*")), len(words))
    defaults = {name: default if equals else None for name, equals, default in pairs if name != "*"}
    return [name for name, _, _ in pairs[:end]], defaults
