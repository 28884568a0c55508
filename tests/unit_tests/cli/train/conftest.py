import dataclasses
import inspect

import pytest


@pytest.fixture
def settings(tmp_path):
    """Makes the settings of `moekit train --device cpu`, with some flags changed."""
    from moekit.cli.train.command import train  # a conftest has to load without typer
    from moekit.cli.train.settings import Settings

    names = {field.name for field in dataclasses.fields(Settings)}  # the other flags are short for --set
    defaults = {name: each.default for name, each in inspect.signature(train).parameters.items() if name in names}
    defaults |= {"out": tmp_path / "run", "overrides": (), "device": "cpu"}
    return lambda **flags: Settings(**defaults | flags)
