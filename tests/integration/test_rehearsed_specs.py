"""A rehearsal builds the GPU job's modules. That needs new processes, which import Megatron after the stand-in."""

import importlib.util
import os

import pytest

from tests.environment import ROOT, needs
from tests.integration.commands import succeed
from tests.integration.test_pretrain import NO_GPU, TWO_RANKS

pytestmark = [pytest.mark.slow, needs("megatron-core", "typer", "rich")]


def test_transformer_engines_spec_has_its_own_names_and_the_local_specs_gradients(tmp_path):
    flags = ["--hybrid"] * bool(importlib.util.find_spec("megatron.core.models.hybrid"))
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    script = ROOT / "tests/integration/rehearsed_specs.py"
    out = succeed(*TWO_RANKS, "run", script, tmp_path, *flags, environment=NO_GPU | {"PYTHONPATH": path}, cwd=tmp_path)
    assert out.count("all equal") == 2
