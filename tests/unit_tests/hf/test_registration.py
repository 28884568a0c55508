import sys

import pytest
from transformers.integrations.moe import ExpertsInterface

from moekit.hf import register
from tests.environment import needs


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[hf\]'"):
        register()


def test_with_a_version_that_takes_only_its_own_experts(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.6.2")
    with pytest.raises(ImportError, match=r"transformers 5.6.2 .* 'transformers>=5.7'"):
        register()


@needs("transformers>=5.27")
def test_without_the_dispatchers_registry_the_experts_still_register(monkeypatch):
    from transformers.distributed.expert_parallel import EPImplementationInterface

    for registry in (ExpertsInterface, EPImplementationInterface):
        monkeypatch.setattr(registry, "_global_mapping", {})
    monkeypatch.setitem(sys.modules, "transformers.distributed.expert_parallel", None)
    with pytest.warns(UserWarning, match="no registry of dispatchers"):
        register()
    assert (list(ExpertsInterface()), list(EPImplementationInterface())) == (["moekit"], [])


def test_an_unknown_back_end():
    with pytest.raises(ValueError, match="backend"):
        register("fastest")
