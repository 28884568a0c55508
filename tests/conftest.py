import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from moekit.cli.launcher.worker import use_batch_scheduling
from tests import ranks

settings.register_profile(
    "moekit",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    phases=[Phase.explicit, Phase.generate],  # shrinking would restart the ranks at every step
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("moekit")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail at once if torch sees no GPU")


def pytest_configure(config):
    gc.set_threshold(ranks.OBJECTS_BETWEEN_COLLECTIONS)
    use_batch_scheduling()  # which all ranks inherit
    if config.getoption("--require-gpu", False) and not torch.cuda.is_available():
        raise pytest.UsageError("--require-gpu was given, but torch sees no GPU")
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
        from tests import strict_interpreter

        strict_interpreter.install()


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch, Megatron and transformers


def pytest_runtest_teardown(item, nextitem):
    """Ranks serve one folder of tests. Megatron's tests destroy the process groups that those of sharding keep."""
    if nextitem is None or nextitem.path.parent != item.path.parent:
        ranks.close_all()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
