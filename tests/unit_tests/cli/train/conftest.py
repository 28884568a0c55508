from functools import partial

import pytest


@pytest.fixture
def settings(tmp_path):
    """Makes the settings of `moekit train --device cpu`, with some flags changed."""
    from moekit.cli.train.settings import Settings  # a conftest has to load without typer

    return partial(Settings, out=tmp_path / "run", device="cpu")
