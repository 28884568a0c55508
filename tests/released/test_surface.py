"""A program that was written against a release still finds what it uses."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import pytest
import typer

from tests.released import surface

RELEASES = sorted(Path(__file__).parent.glob("*/surface.json"))
# Users gain by these, and CHANGELOG.md has the upgrade step for each.
DELIBERATE = {
    f"moekit.megatron.get_gpt_layer_{kind}_spec: per_document_loss defaulted to True, and now to False"
    for kind in ("local", "with_transformer_engine")
}


def test_nothing_that_was_released_is_broken():
    assert RELEASES
    current = surface.describe()
    lines = [line for path in RELEASES for line in surface.breaks(json.loads(path.read_text()), current)]
    assert set(lines) == DELIBERATE, "\n".join(set(lines) ^ DELIBERATE)


def test_the_ready_spec_is_a_layer_with_moekits_mlp():
    from megatron.core.transformer.spec_utils import ModuleSpec

    import moekit.megatron
    from moekit.megatron.compat import open_slot
    from moekit.megatron.ready import gpt_layer_spec

    assert isinstance(gpt_layer_spec, ModuleSpec)
    assert open_slot(gpt_layer_spec.submodules.mlp)[0] is moekit.megatron.MoELayer


def _breaks(add, old, new):
    """The checker's own tests follow: it has to notice a break, and to let an addition pass."""
    surfaces = [{"signatures": {}, "facts": {}, "exact": {}} for _ in range(2)]
    add(surfaces[0], old)
    add(surfaces[1], new)
    return "\n".join(surface.breaks(*surfaces))


def _add_object(found, value):
    surface.add_object(found, "tests.thing", value)


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda x, y=1, w=0, *, z=2, v=3, **options: 0, ""),
        (lambda x=0, y=1, z=2, **more: 0, ""),
        (lambda x, *, y=1, z=2, **options: 0, "took ['x', 'y'] by position"),
        (lambda x, w=0, y=1, *, z=2, **options: 0, "by position"),
        (lambda tokens, y=1, *, z=2, **options: 0, "has lost x"),
        (lambda x, y=1, **options: 0, "has lost z"),
        (lambda x, y=1, *, z=2: 0, "has lost **options"),
        (lambda x, y=1, *, z=3, **options: 0, "z defaulted to 2, and now to 3"),
        (lambda x, y, *, z=2, **options: 0, "y defaulted to 1, and now to nothing"),
        (lambda x, y=1, *, z=2, v, **options: 0, "now needs v"),
        (None, "is gone"),
    ],
)
def test_a_function_may_gain_only_optional_parameters(changed, complaint):
    found = _breaks(_add_object, lambda x, y=1, *, z=2, **options: 0, changed)
    assert complaint in found if complaint else not found


def test_a_class_keeps_its_fields_and_methods_and_a_tuple_its_length():
    @dataclasses.dataclass
    class Old:
        size: int = 1

        def grow(self, by=1): ...

    @dataclasses.dataclass
    class New:
        size: int = 2

    class Pair(NamedTuple):
        first: int

    class Longer(NamedTuple):
        first: int
        second: int = 0

    assert _breaks(_add_object, Old, New).splitlines() == [
        "tests.thing: size defaulted to 1, and now to 2",
        "tests.thing.grow: is gone",
        "tests.thing: has lost 'grow'",
    ]
    assert "was ['first'], and is ['first', 'second']" in _breaks(_add_object, Pair, Longer)


def test_a_command_keeps_its_flags_defaults_and_choices():
    def add(found, function):
        app = typer.Typer(add_completion=False)
        app.command()(function)
        surface.add_command(found, "$ run", typer.main.get_command(app))

    def old(steps: int = 3, kind: Literal["a", "b"] = "a", seed: int = 0): ...

    def new(out: Annotated[str, typer.Option()], steps: int = 4, kind: Literal["a", "c"] = "a"): ...

    assert _breaks(add, old, new).splitlines() == [
        "$ run: now needs --out",
        "$ run --steps: has lost 'default 3'",
        "$ run --kind: has lost 'choice b'",
        "$ run --seed: is gone",
    ]


def test_only_what_the_docs_show_is_recorded():
    class Thing:
        def __init__(self, size, *, dry_run=False, hidden=0): ...
        def grow(self): ...
        def helper(self): ...

    found = {"signatures": {}, "facts": {}, "exact": {}}
    surface.add_object(found, "tests.Thing", Thing)
    recorded = surface.documented(found, "`Thing(size).grow()` has a hidden helper, and takes `--dry-run`.")
    assert recorded["signatures"] == {"tests.Thing": ["size", "*", "dry_run=False"], "tests.Thing.grow": []}
    assert recorded["facts"] == {"tests.Thing": ["grow"]}
