import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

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
    # Inherited by all ranks. Otherwise gloo's threads preempt the holder of a lock, and spin until their turn ends.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if config.getoption("--require-gpu", False) and not torch.cuda.is_available():
        raise pytest.UsageError("--require-gpu was given, but torch sees no GPU")
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
        from tests import strict_interpreter

        strict_interpreter.install()


@pytest.fixture(scope="module", autouse=True)
def _end_ranks():
    """Idle gloo groups poll, and those of the whole suite would take most of two cores."""
    yield
    ranks.close_all()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
