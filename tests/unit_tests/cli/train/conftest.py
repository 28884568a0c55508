import inspect

import pytest

from moekit.cli.train.command import train
from moekit.cli.train.settings import Settings


@pytest.fixture
def settings(tmp_path):
    """Makes the settings of `moekit train --device cpu`, with some flags changed."""
    defaults = {
        name: parameter.default for name, parameter in inspect.signature(train).parameters.items() if name != "context"
    }
    defaults |= {"out": tmp_path / "run", "overrides": (), "device": "cpu"}
    return lambda **flags: Settings(**defaults | flags)
