from functools import partial

import pytest


@pytest.fixture
def settings(tmp_path):
    """Makes the settings of `moekit train --device cpu`, with some flags changed."""
    from benchmarks.train_step import default_settings  # a conftest has to load without typer

    return partial(default_settings, out=tmp_path / "run")
